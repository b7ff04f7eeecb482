"""Saves after each epoch and resumes by itself, but a resumed job starts its learning-rate schedule again."""

import os
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader


def main() -> None:
    torch.manual_seed(0)
    rows = torch.utils.data.TensorDataset(torch.randn(32, 8), torch.randn(32, 1))
    model = nn.Linear(8, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / 100))
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer}
    first_epoch = 0
    if os.path.exists("last.pt"):
        saved = torch.load("last.pt")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        first_epoch = saved["epochs"]
    for epoch in range(first_epoch, 50):
        for x, y in DataLoader(rows, batch_size=8, shuffle=True, generator=torch.Generator().manual_seed(epoch)):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            scheduler.step()
        torch.save({"epochs": epoch + 1} | {name: part.state_dict() for name, part in parts.items()}, "last.tmp")
        os.replace("last.tmp", "last.pt")


if __name__ == "__main__":
    main()
