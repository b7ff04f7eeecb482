import os

import torch
import torch.distributed as dist
import torch.nn as nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

SNAPSHOT = "snapshot.pt"
EPOCHS = 5


class Velocity(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(7, 48), nn.SiLU(), nn.Linear(48, 6))

    def forward(self, x, t):
        return self.net(torch.cat([x, t], dim=1))


def write_snapshot(model, opt, epochs_run):
    rng = [None] * dist.get_world_size()
    dist.all_gather_object(rng, torch.get_rng_state())
    if dist.get_rank() == 0:
        snapshot = {"model": model.module.state_dict(), "opt": opt.state_dict(), "epochs_run": epochs_run, "rng": rng}
        torch.save(snapshot, SNAPSHOT + ".tmp")
        os.replace(SNAPSHOT + ".tmp", SNAPSHOT)
    dist.barrier()


def read_snapshot(model, opt):
    snapshot = torch.load(SNAPSHOT)
    model.module.load_state_dict(snapshot["model"])
    opt.load_state_dict(snapshot["opt"])
    torch.set_rng_state(snapshot["rng"][dist.get_rank()])
    return snapshot["epochs_run"]


def main():
    rank = dist.get_rank()
    torch.manual_seed(0)
    poses = torch.randn(256, 2) @ torch.randn(2, 6)
    model = DDP(Velocity())
    opt = torch.optim.Adam(model.parameters(), lr=3e-3)
    torch.manual_seed(100 + rank)
    sampler = DistributedSampler(poses)
    loader = DataLoader(poses, batch_size=16, sampler=sampler)

    epochs_run = read_snapshot(model, opt) if os.path.exists(SNAPSHOT) else 0
    for epoch in range(epochs_run, EPOCHS):
        sampler.set_epoch(epoch)
        for clean in loader:
            noise = torch.randn_like(clean)
            t = torch.rand(len(clean), 1)
            loss = (model(torch.lerp(noise, clean, t), t) - (clean - noise)).square().mean()
            opt.zero_grad()
            loss.backward()
            opt.step()
        if rank == 0:
            print(f"Epoch {epoch} | loss {loss.item():.4f}")
        write_snapshot(model, opt, epoch + 1)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
