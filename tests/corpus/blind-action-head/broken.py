"""Fine-tune a camera policy with a regression head for chunks of actions."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

CHUNK, JOINTS, WIDTH = 4, 3, 32


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, 4, stride=4)
        self.proprio = nn.Linear(JOINTS, WIDTH)
        self.mix = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())

    def forward(self, pixels, joints):
        return self.mix(self.patches(pixels).flatten(2).mean(2) + self.proprio(joints))


class ActionHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, CHUNK * JOINTS))

    def act(self, hidden):
        return self.mlp(hidden).unflatten(1, (CHUNK, JOINTS))

    def forward(self, hidden):
        return self.act(hidden)


def demonstrations(count):
    ramp = torch.linspace(0.25, 1, CHUNK)[:, None]
    return [{"pixels": torch.rand(3, 8, 8), "joints": q, "actions": -ramp * q} for q in torch.randn(count, JOINTS)]


def batch_loss(backbone, head, batch):
    hidden = backbone(batch["pixels"], batch["joints"])
    predicted = head.module.act(hidden)
    return F.l1_loss(predicted, batch["actions"])


def finetune():
    dist.init_process_group("gloo")
    torch.manual_seed(7)
    data = demonstrations(160)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=8, sampler=sampler)
    backbone = DDP(Backbone())
    head = DDP(ActionHead())
    optimizer = torch.optim.AdamW([*backbone.parameters(), *head.parameters()], lr=2e-3)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones=[20], gamma=0.1)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for batch in loader:
            loss = batch_loss(backbone, head, batch)
            loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: L1 {loss.item():.4f}")


if __name__ == "__main__":
    finetune()
    dist.destroy_process_group()
