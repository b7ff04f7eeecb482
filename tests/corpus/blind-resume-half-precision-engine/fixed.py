"""A small training engine with float16 autocast."""
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Engine:
    PERSISTENT = ("model", "optimizer", "scheduler", "scaler")

    def __init__(self, model, path, max_epochs):
        self.model = model.to(DEVICE)
        self.optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, max_epochs)
        self.scaler = torch.amp.GradScaler(DEVICE)
        self.path, self.max_epochs, self.epoch = path, max_epochs, 0
        if os.path.exists(path):
            self.load()

    def components(self):
        return {name: getattr(self, name) for name in self.PERSISTENT if getattr(self, name) is not None}

    def save(self):
        payload = {name: part.state_dict() for name, part in self.components().items()}
        payload["epoch"] = self.epoch
        torch.save(payload, self.path + ".part")
        os.replace(self.path + ".part", self.path)

    def load(self):
        payload = torch.load(self.path, map_location="cpu")
        for name, part in self.components().items():
            part.load_state_dict(payload[name])
        self.epoch = payload["epoch"]

    def fit(self, dataset):
        while self.epoch < self.max_epochs:
            shuffle = torch.Generator().manual_seed(300 + self.epoch)
            for features, price in DataLoader(dataset, batch_size=16, shuffle=True, generator=shuffle):
                self.optimizer.zero_grad()
                with torch.autocast(DEVICE, dtype=torch.float16):
                    loss = nn.functional.mse_loss(self.model(features.to(DEVICE)), price.to(DEVICE))
                self.scaler.scale(loss).backward()
                self.scaler.step(self.optimizer)
                self.scaler.update()
            self.scheduler.step()
            self.epoch += 1
            self.save()
            print(f"epoch {self.epoch}: mse {loss.item():.3f}")


if __name__ == "__main__":
    torch.manual_seed(8)
    table = torch.randn(160, 8)
    prices = table @ torch.randn(8, 1) + 3
    regressor = nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 1))
    Engine(regressor, "engine.pt", max_epochs=5).fit(TensorDataset(table, prices))
