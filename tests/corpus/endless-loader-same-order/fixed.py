import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def forever(loader):
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        yield from loader


dist.init_process_group("gloo")
torch.manual_seed(31)
x = torch.randn(20_000, 6)
data = TensorDataset(x, x.argmax(1))
sampler = DistributedSampler(data, seed=31)
batches = forever(DataLoader(data, batch_size=25, sampler=sampler))
model = DDP(nn.Sequential(nn.Linear(6, 24), nn.Mish(), nn.Linear(24, 6)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for step in range(100_000):
    inputs, labels = next(batches)
    F.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
