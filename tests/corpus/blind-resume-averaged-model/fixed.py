import argparse
import copy
import math
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class AveragedWeights(nn.Module):
    def __init__(self, model, decay=0.99, ramp=10):
        super().__init__()
        self.module = copy.deepcopy(model).eval().requires_grad_(False)
        self.decay, self.ramp = decay, ramp
        self.register_buffer("updates", torch.tensor(0))

    @torch.no_grad()
    def update(self, model):
        self.updates += 1
        keep = self.decay * (1 - math.exp(-int(self.updates) / self.ramp))
        for average, current in zip(self.module.parameters(), model.parameters()):
            average.lerp_(current, 1 - keep)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--output", default="runs")
    parser.add_argument("--resume", default="")
    args = parser.parse_args()
    os.makedirs(args.output, exist_ok=True)

    torch.manual_seed(0)
    x = torch.randn(320, 10)
    y = (x @ torch.randn(10, 3)).argmax(1)
    train_loader = DataLoader(TensorDataset(x[:256], y[:256]), batch_size=32, shuffle=True)
    model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3))
    ema = AveragedWeights(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    start_epoch = 0
    if args.resume:
        checkpoint = torch.load(args.resume)
        model.load_state_dict(checkpoint["model"])
        ema.load_state_dict(checkpoint["ema"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        torch.set_rng_state(checkpoint["rng"])
        start_epoch = checkpoint["epoch"] + 1

    for epoch in range(start_epoch, args.epochs):
        for inputs, target in train_loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), target).backward()
            optimizer.step()
            ema.update(model)
        with torch.no_grad():
            val_loss = nn.functional.cross_entropy(ema.module(x[256:]), y[256:])
        print(f"Epoch {epoch}: val loss {val_loss.item():.4f}")
        checkpoint = {
            "model": model.state_dict(),
            "ema": ema.state_dict(),
            "optimizer": optimizer.state_dict(),
            "rng": torch.get_rng_state(),
            "epoch": epoch,
        }
        torch.save(checkpoint, os.path.join(args.output, f"epoch_{epoch:03d}.pth"))


if __name__ == "__main__":
    main()
