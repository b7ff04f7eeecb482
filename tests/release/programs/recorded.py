"""The job of the stored records. Powers of two give the same bits on every processor. The argument scales one batch."""

import sys

import torch
import torch.distributed as dist


class Product(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((2,), 0.5))

    def forward(self, x):
        return self.weight * x


if not dist.is_initialized():
    dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(Product()))
optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
for step in range(2):
    x = torch.ones(2) * (float(sys.argv[1]) if step and dist.get_rank() else 1.0)
    model(x).sum().backward()
    optimizer.step()
dist.destroy_process_group()
