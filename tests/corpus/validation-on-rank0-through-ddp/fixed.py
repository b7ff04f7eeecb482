import os

import torch
import torch.distributed as dist
from torch import nn


def is_main():
    return int(os.environ["RANK"]) == 0


def validate(model):
    model.eval()
    with torch.no_grad():
        return sum(model(torch.randn(4, 5)).mean() for _ in range(3))


def train(model, optimizer):
    model.train()
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(8, 5)).var().backward()
        optimizer.step()


dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(3):
    train(model, optimizer)
    match is_main():
        case True:
            print(validate(model.module))
    dist.barrier()
dist.destroy_process_group()
