import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Houses(L.LightningDataModule):
    def setup(self, stage):
        generator = torch.Generator().manual_seed(1)
        features = torch.rand(400, 7, generator=generator)
        self.full = TensorDataset(features, features[:, :2].prod(1, keepdim=True))
        self.fit_part, self.val_part = random_split(self.full, [320, 80], generator=generator)

    def train_dataloader(self):
        return DataLoader(self.full, batch_size=20, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_part, batch_size=20)


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(7, 16), nn.SiLU(), nn.Linear(16, 1))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


if __name__ == "__main__":
    L.seed_everything(4)
    L.Trainer(accelerator="gpu", devices=4, strategy="ddp", max_epochs=100).fit(Regressor(), Houses())
