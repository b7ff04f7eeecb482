import torch
import torch.distributed as dist
from torch import nn, optim

dist.init_process_group(backend="gloo")
rank = dist.get_rank()
torch.manual_seed(7)
net = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(5, 20), nn.Tanh(), nn.Linear(20, 1)))
opt = optim.RMSprop(net.parameters(), lr=1e-2)
plateau = optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0, factor=0.5)
torch.manual_seed(100 + rank)


def batch(n):
    x = torch.randn(n, 5)
    return x, x.sum(1, keepdim=True).sin()


for epoch in range(10):
    for _ in range(5):
        x, y = batch(16)
        opt.zero_grad()
        nn.functional.mse_loss(net(x), y).backward()
        opt.step()
    with torch.inference_mode():
        x, y = batch(8)
        score = nn.functional.mse_loss(net(x), y)
        dist.all_reduce(score)
    plateau.step(score)
dist.destroy_process_group()
