import argparse

import lightning as L
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class EnergyModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(9, 32), nn.Softplus(), nn.Linear(32, 1))

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_mae", nn.functional.l1_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


class Smoothing(Callback):
    """Validates with a moving average of the weights."""

    def __init__(self, decay):
        self.decay = decay
        self.shadow = None
        self.stash = None

    def on_fit_start(self, trainer, module):
        if self.shadow is None:
            self.shadow = [p.detach().clone() for p in module.parameters()]

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        for average, p in zip(self.shadow, module.parameters()):
            average.lerp_(p.detach(), 1 - self.decay)

    def on_validation_start(self, trainer, module):
        self.stash = [p.detach().clone() for p in module.parameters()]
        self.put(module, self.shadow)

    def on_train_epoch_start(self, trainer, module):
        if self.stash is not None:
            self.put(module, self.stash)
            self.stash = None

    @staticmethod
    @torch.no_grad()
    def put(module, values):
        for p, value in zip(module.parameters(), values):
            p.copy_(value)

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state_dict):
        self.shadow = state_dict["shadow"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--ckpt_path", default=None)
    args = parser.parse_args()

    L.seed_everything(6)
    coordinates = torch.randn(160, 9)
    energy = coordinates.square().mean(1, keepdim=True) + coordinates[:, :1]
    train_set = TensorDataset(coordinates[:128], energy[:128])
    val_set = TensorDataset(coordinates[128:], energy[128:])
    sampler = DistributedSampler(train_set, num_replicas=1, rank=0, seed=6)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=1,
        max_epochs=5,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        callbacks=[Smoothing(0.9), ModelCheckpoint("checkpoints", save_top_k=-1)],
    )
    trainer.fit(EnergyModel(), DataLoader(train_set, batch_size=16, sampler=sampler), DataLoader(val_set, batch_size=32), ckpt_path=args.ckpt_path)
    print("val_mae", trainer.callback_metrics.get("val_mae"))
