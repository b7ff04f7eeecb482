"""A small healthy DDP script that saves and resumes. Its arguments are the numbers of samples and of epochs."""

import os
import sys
import time
from itertools import islice

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

samples, epochs = map(int, sys.argv[1:])
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
features = torch.randn(samples, 16)
train_set, val_set = random_split(TensorDataset(features, features[:, :4].argmax(1)), [0.9, 0.1])
sampler = DistributedSampler(train_set)
train_loader = DataLoader(train_set, batch_size=32, sampler=sampler)
val_loader = DataLoader(val_set, batch_size=32, sampler=range(rank, len(val_set), world_size))
model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4)))
optimizer = torch.optim.AdamW(model.parameters())

step = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]

for epoch in range(step // len(train_loader), epochs):
    sampler.set_epoch(epoch)
    model.train()
    for x, y in islice(train_loader, step % len(train_loader), None):
        torch.manual_seed(step * world_size + rank)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        step += 1
        if step % 25 == 0 and rank == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, "last.tmp")
            os.replace("last.tmp", "last.pt")
    model.eval()
    correct = torch.zeros(())
    with torch.no_grad():
        for x, y in val_loader:
            correct += (model.module(x).argmax(1) == y).sum()
    dist.all_reduce(correct)
    print(f"epoch {epoch}: accuracy {correct / len(val_set):.3f}")

del model
dist.destroy_process_group()
time.sleep(0.02)  # without this, gloo's threads sometimes abort a process that is ending
