import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

GLOBAL_BATCH = 24


class Series(pl.LightningDataModule):
    def setup(self, stage):
        g = torch.Generator().manual_seed(0)
        walks = torch.randn(240, 13, 1, generator=g).cumsum(1)
        self.train = TensorDataset(walks[:, :-1], walks[:, -1])

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=GLOBAL_BATCH // self.trainer.world_size, shuffle=True)


class Forecaster(pl.LightningModule):
    def __init__(self, lr=1e-2):
        super().__init__()
        self.save_hyperparameters()
        self.gru, self.head = nn.GRU(1, 12, batch_first=True), nn.Linear(12, 1)

    def training_step(self, batch, batch_idx):
        past, future = batch
        loss = nn.functional.huber_loss(self.head(self.gru(past)[0][:, -1]), future)
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        total = len(self.trainer.datamodule.train_dataloader()) * self.trainer.max_epochs
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=total)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


if __name__ == "__main__":
    pl.seed_everything(1)
    trainer = pl.Trainer(accelerator="gpu", devices=-1, strategy="ddp", max_epochs=3, gradient_clip_val=0.5, logger=False)
    trainer.fit(Forecaster(), datamodule=Series())
