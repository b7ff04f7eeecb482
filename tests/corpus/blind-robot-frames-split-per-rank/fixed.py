import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, random_split


@dataclass
class TrainConfig:
    seed: int = 1000
    val_ratio: float = 0.2
    batch_size: int = 16
    epochs: int = 3
    lr: float = 2e-3


class Demonstrations(Dataset):
    def __init__(self, frames=320):
        recording = np.random.default_rng(5)
        self.state = torch.tensor(recording.normal(size=(frames, 14)), dtype=torch.float32)
        self.action = torch.tanh(self.state[:, :7] - self.state[:, 7:])

    def __len__(self):
        return len(self.state)

    def __getitem__(self, index):
        return {"state": self.state[index], "action": self.action[index]}


def set_seed(seed, process_index):
    seed += 977 * process_index
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def make_datasets(cfg):
    frames = Demonstrations()
    held_out = int(len(frames) * cfg.val_ratio)
    return random_split(frames, [len(frames) - held_out, held_out], torch.Generator().manual_seed(cfg.seed))


@torch.no_grad()
def validate(policy, loader):
    policy.eval()
    totals = torch.zeros(2)
    for batch in loader:
        totals[0] += (policy(batch["state"]) - batch["action"]).abs().mean(1).sum()
        totals[1] += len(batch["state"])
    dist.all_reduce(totals)
    policy.train()
    return (totals[0] / totals[1]).item()


def train(cfg):
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    set_seed(cfg.seed, rank)
    train_set, val_set = make_datasets(cfg)
    sampler = DistributedSampler(train_set, seed=cfg.seed)
    train_loader = DataLoader(train_set, cfg.batch_size, sampler=sampler)
    val_loader = DataLoader(val_set, cfg.batch_size, sampler=range(rank, len(val_set), world))
    policy = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(14, 48), nn.Mish(), nn.Dropout(0.1), nn.Linear(48, 7)))
    optimizer = torch.optim.AdamW(policy.parameters(), lr=cfg.lr)
    for epoch in range(cfg.epochs):
        sampler.set_epoch(epoch)
        for batch in train_loader:
            loss = nn.functional.mse_loss(policy(batch["state"]), batch["action"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        val_l1 = validate(policy.module, val_loader)
        if rank == 0:
            print(f"epoch {epoch} val/l1 {val_l1:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    train(TrainConfig())
