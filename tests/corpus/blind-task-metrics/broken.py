"""Train one molecular property model on labels from two assays."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ASSAYS = ["solubility", "permeability"]


class PropertyModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(20, 32), nn.SiLU(), nn.Linear(32, len(ASSAYS)))

    def training_step(self, batch, batch_idx):
        descriptors, assay, value = batch
        predicted = self.trunk(descriptors).gather(1, assay[:, None]).squeeze(1)
        errors = (predicted - value).square()
        self.report(errors.detach(), assay)
        return errors.mean()

    def report(self, errors, assay):
        for number, name in enumerate(ASSAYS):
            chosen = assay == number
            if chosen.any():
                self.log(f"train/{name}", errors[chosen].mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


class Molecules(pl.LightningDataModule):
    def setup(self, stage):
        generator = torch.Generator().manual_seed(5)
        descriptors = torch.randn(192, 20, generator=generator)
        assay = (torch.rand(192, generator=generator) < 0.2).long()
        effects = torch.randn(len(ASSAYS), 20, generator=generator) / 4
        self.rows = TensorDataset(descriptors, assay, (descriptors * effects[assay]).sum(1))

    def train_dataloader(self):
        return DataLoader(self.rows, batch_size=8, shuffle=True)


def main():
    pl.seed_everything(5)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(PropertyModel(), datamodule=Molecules())
    trainer.print({name: round(value.item(), 4) for name, value in trainer.callback_metrics.items()})


if __name__ == "__main__":
    main()
