import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

accelerator = Accelerator()
set_seed(5)
readings = torch.randn(2000, 6)
data = TensorDataset(readings, readings.sum(1, keepdim=True))
sampler = DistributedSampler(data, accelerator.num_processes, accelerator.process_index)
loader = DataLoader(data, batch_size=10, sampler=sampler)
net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 1))
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
net, optimizer, loader = accelerator.prepare(net, optimizer, loader)

for epoch in range(20):
    sampler.set_epoch(epoch)
    for x, y in loader:
        accelerator.backward(nn.functional.huber_loss(net(x), y))
        optimizer.step()
        optimizer.zero_grad()
accelerator.end_training()
