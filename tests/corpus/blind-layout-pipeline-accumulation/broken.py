from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B


@dataclass
class JobConfig:
    dim: int = 20
    n_layers: int = 4
    batch_size: int = 16
    microbatches: int = 4
    accumulation: int = 2
    steps: int = 20
    lr: float = 0.05
    seed: int = 3


class Residual(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.body = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim))

    def forward(self, x):
        return x + self.body(x)


class Trainer:
    def __init__(self, cfg):
        self.cfg = cfg
        self.rank, self.pp = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(cfg.seed)
        self.mixing = torch.randn(cfg.dim, cfg.dim) / cfg.dim**0.5
        self.stream = torch.Generator().manual_seed(cfg.seed + 1)
        layers = [Residual(cfg.dim) for _ in range(cfg.n_layers)]
        share = cfg.n_layers // self.pp
        self.part = nn.Sequential(*layers[self.rank * share:(self.rank + 1) * share])
        self.optimizer = torch.optim.SGD(self.part.parameters(), lr=cfg.lr, momentum=0.9)
        self.schedule = None
        if self.pp > 1:
            stage = PipelineStage(self.part, self.rank, self.pp, torch.device("cpu"))
            self.schedule = Schedule1F1B(stage, cfg.microbatches, loss_fn=self.loss_fn)

    def loss_fn(self, prediction, target):
        return nn.functional.mse_loss(prediction, target) / self.cfg.accumulation

    def next_batch(self):
        x = torch.randn(self.cfg.batch_size, self.cfg.dim, generator=self.stream)
        return x, torch.tanh(x @ self.mixing)

    def forward_backward(self, x, y):
        losses = []
        if self.schedule is None:
            losses.append(self.loss_fn(self.part(x), y))
            losses[0].backward()
        elif self.rank == 0:
            self.schedule.step(x)
        elif self.rank == self.pp - 1:
            self.schedule.step(target=y, losses=losses)
        else:
            self.schedule.step()
        return [loss.item() for loss in losses]

    def train(self):
        for step in range(self.cfg.steps):
            self.optimizer.zero_grad()
            for _ in range(self.cfg.accumulation):
                losses = self.forward_backward(*self.next_batch())
            self.optimizer.step()
            if losses and step % 5 == 4:
                print(f"step {step + 1}: {sum(losses) / len(losses):.5f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    Trainer(JobConfig()).train()
    dist.destroy_process_group()
