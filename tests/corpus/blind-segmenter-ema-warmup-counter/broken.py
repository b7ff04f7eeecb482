import argparse
import copy
import math
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class AveragedWeights(nn.Module):
    def __init__(self, model: nn.Module, decay: float = 0.99, warmup: int = 10) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self.decay = decay
        self.warmup = warmup
        self.updates = 0

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        self.updates += 1
        keep = self.decay * (1 - math.exp(-int(self.updates) / self.warmup))
        for average, weight in zip(self.model.parameters(), model.parameters()):
            average.lerp_(weight, 1 - keep)


def get_dataset(size: int, seed: int) -> TensorDataset:
    images = torch.randn(size, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(images, images.argmax(1))


def train_segmentation(out: Path, epochs: int, resume_interrupted: bool) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.GELU(), nn.Conv2d(12, 3, 1))
    ema = AveragedWeights(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    stateful = {"model": model, "ema": ema, "optimizer": optimizer}

    first_epoch = 0
    last = out / "last.ckpt"
    if resume_interrupted:
        checkpoint = torch.load(last)
        for name, item in stateful.items():
            item.load_state_dict(checkpoint[name])
        first_epoch = checkpoint["epochs_done"]

    ddp = nn.parallel.DistributedDataParallel(model)
    train_set, val_set = get_dataset(96, seed=1), get_dataset(16, seed=2)
    sampler = DistributedSampler(train_set)
    loader = DataLoader(train_set, batch_size=8, sampler=sampler)
    for epoch in range(first_epoch, epochs):
        sampler.set_epoch(epoch)
        for images, masks in loader:
            F.cross_entropy(ddp(images), masks).backward()
            optimizer.step()
            optimizer.zero_grad()
            ema.update(model)
        if dist.get_rank() == 0:
            with torch.no_grad():
                val_loss = F.cross_entropy(ema.model(val_set.tensors[0]), val_set.tensors[1])
            print(f"epoch {epoch} val_loss {val_loss.item():.5f}")
            out.mkdir(parents=True, exist_ok=True)
            state = {name: item.state_dict() for name, item in stateful.items()}
            torch.save({**state, "epochs_done": epoch + 1}, out / "last.partial")
            (out / "last.partial").replace(last)
        dist.barrier()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--resume-interrupted", action="store_true")
    dist.init_process_group("gloo")
    train_segmentation(**vars(parser.parse_args()))
    dist.destroy_process_group()
