import random

import torch
import torch.distributed as dist
from torch import nn


class MultiTask(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Linear(6, 8)
        self.heads = nn.ModuleDict({"depth": nn.Linear(8, 1), "normals": nn.Linear(8, 3)})

    def forward(self, x, task):
        return self.heads[task](self.shared(x))


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(MultiTask(), find_unused_parameters=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
tasks = random.Random(dist.get_rank())
for _ in range(10):
    task = tasks.choice(["depth", "normals"])
    model(torch.randn(4, 6), task).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
