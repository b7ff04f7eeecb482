"""Lightning, under the wrapper that the first argument names. The second names a fault to plant."""

import sys

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import instep

wrapper, fault = sys.argv[1:]
STRATEGIES = {"ddp": "ddp", "fsdp1": "fsdp", **{f"zero{stage}": f"deepspeed_stage_{stage}" for stage in (1, 2, 3)}}


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(7))

    def forward(self, x):
        if fault == "drift":
            self.mean.lerp_(x.mean(0).to(self.mean.dtype), 0.1)
        return x - self.mean.to(x.dtype)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(Centred(), nn.Linear(7, 13), nn.Tanh(), nn.Dropout(0.1), nn.Linear(13, 3))

    def on_train_start(self):
        if fault != "rng":
            instep.seed(0, per_rank=True)

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(
            self.net(batch[0]), batch[1], reduction="sum" if fault == "scaling" else "mean"
        )
        if fault != "hang" or self.trainer.is_global_zero:
            self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


if fault != "unrepeatable":
    L.seed_everything(0)
rows = torch.Generator().manual_seed(1)
data = TensorDataset(torch.randn(96, 7, generator=rows), torch.randint(3, (96,), generator=rows))
trainer = L.Trainer(
    accelerator="gpu",
    devices=8,
    strategy=STRATEGIES[wrapper],
    precision="bf16-mixed",
    max_epochs=2,
    use_distributed_sampler=fault != "data",
    logger=False,
)
trainer.fit(Classifier(), DataLoader(data, batch_size=4, shuffle=True, generator=rows))
