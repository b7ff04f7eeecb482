"""Distil a video latent teacher into a small student, keeping an average of its weights."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

CHECKPOINT = "distill.pt"
EPOCHS, AVERAGE_FROM, DECAY = 6, 3, 0.98


class Average:
    def __init__(self, module):
        self.shadow = {name: p.detach().clone() for name, p in module.named_parameters()}

    @torch.no_grad()
    def update(self, module):
        for name, p in module.named_parameters():
            self.shadow[name].lerp_(p, 1 - DECAY)


class Distillation:
    def __init__(self):
        torch.manual_seed(2)
        self.teacher = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16)).requires_grad_(False)
        self.student = nn.Sequential(nn.Linear(16, 24), nn.SiLU(), nn.Linear(24, 16))
        self.ddp = nn.parallel.DistributedDataParallel(self.student)
        self.optimizer = torch.optim.AdamW(self.student.parameters(), lr=5e-3)
        latents = TensorDataset(torch.randn(128, 4, 16))
        self.loader = DataLoader(latents, batch_size=8, sampler=DistributedSampler(latents))
        self.average = Average(self.student) if AVERAGE_FROM == 0 else None
        self.epoch = self.step = 0

    def save(self):
        state = {
            "student": self.student.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "average": self.average.shadow if self.average else None,
            "epoch": self.epoch,
            "step": self.step,
        }
        if dist.get_rank() == 0:
            torch.save(state, CHECKPOINT + ".part")
            os.replace(CHECKPOINT + ".part", CHECKPOINT)
        dist.barrier()

    def restore(self):
        state = torch.load(CHECKPOINT)
        self.student.load_state_dict(state["student"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.epoch, self.step = state["epoch"], state["step"]
        if self.average is not None:
            self.average.shadow = state["average"]

    def train(self):
        if os.path.exists(CHECKPOINT):
            self.restore()
        for epoch in range(self.epoch, EPOCHS):
            self.loader.sampler.set_epoch(epoch)
            for (latent,) in self.loader:
                loss = nn.functional.mse_loss(self.ddp(latent), self.teacher(latent))
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                self.step += 1
                if self.average is not None:
                    self.average.update(self.student)
                elif self.step >= AVERAGE_FROM:
                    self.average = Average(self.student)
            self.epoch = epoch + 1
            self.save()
        if dist.get_rank() == 0:
            print(f"averaged weights: norm {nn.utils.get_total_norm(self.average.shadow.values()):.6f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    Distillation().train()
    dist.destroy_process_group()
