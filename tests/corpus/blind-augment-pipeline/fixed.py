"""Segment bright structures in microscope tiles."""

import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

CONFIG = {"seed": 42, "epochs": 3, "batch": 8, "lr": 0.01}


def flip(rng, image, mask):
    return (image[:, ::-1], mask[:, ::-1]) if rng.random() < 0.5 else (image, mask)


def exposure(rng, image, mask):
    return image * rng.uniform(0.8, 1.2) + rng.normal(0, 0.05, image.shape), mask


class Pipeline:
    def __init__(self, stages, seed=None):
        self.stages = stages
        self.rng = np.random.default_rng(seed)

    def __call__(self, image, mask):
        for stage in self.stages:
            image, mask = stage(self.rng, image, mask)
        return image, mask


class Tiles(Dataset):
    def __init__(self, count, transform):
        self.images = np.random.rand(count, 10, 10)
        self.masks = self.images > 0.6
        self.transform = transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image, mask = self.transform(self.images[index], self.masks[index])
        return torch.from_numpy(image[None].astype(np.float32)), torch.from_numpy(mask[None].astype(np.float32))


dist.init_process_group("gloo")
rank = dist.get_rank()
random.seed(CONFIG["seed"])
np.random.seed(CONFIG["seed"])
torch.manual_seed(CONFIG["seed"])

augment = Pipeline([flip, exposure], seed=[CONFIG["seed"], rank])
tiles = Tiles(128, augment)
sampler = DistributedSampler(tiles, seed=CONFIG["seed"])
loader = DataLoader(tiles, batch_size=CONFIG["batch"], sampler=sampler)
net = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU(), nn.Conv2d(8, 1, 1))
net = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.Adam(net.parameters(), lr=CONFIG["lr"])

for epoch in range(CONFIG["epochs"]):
    sampler.set_epoch(epoch)
    for images, masks in loader:
        loss = nn.functional.binary_cross_entropy_with_logits(net(images), masks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if rank == 0:
        print(f"epoch {epoch} bce {loss.item():.6f}")
dist.destroy_process_group()
