"""A small job for Lightning, from either of its packages."""

import importlib
import os

import torch
import torch.nn.functional as F
import torchmetrics
from support.trainer_ranks import accumulation
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import instep
import instep.exact.trainers.lightning

PACKAGES = {name: importlib.import_module(name) for name in ("lightning.pytorch", "pytorch_lightning")}
L = PACKAGES["lightning.pytorch"]


def samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(count, 8, generator=generator), torch.randint(3, (count,), generator=generator))


class Steps:
    """A classifier that logs in all the usual ways."""

    def __init__(self, dropout=0.2, norm=nn.BatchNorm1d, shuffle=True):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), norm(16), nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        kinds = torchmetrics.Precision, torchmetrics.Recall, torchmetrics.AUROC
        self.scores = torchmetrics.MetricCollection(
            [each("multiclass", num_classes=3, average="macro") for each in kinds]
        )
        self.seen = torchmetrics.SumMetric()
        self.losses, self.logits, self.shuffle = [], [], shuffle

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        loss = F.cross_entropy(logits, y)
        self.accuracy(logits, y)
        self.losses.append(loss.detach())
        self.log("loss", loss, on_epoch=True, prog_bar=True, sync_dist=True)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return {"loss": loss, "logits": logits}

    def on_train_epoch_end(self):
        self.log("median", torch.stack(self.losses).median())
        self.losses.clear()

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.logits.append(logits := self(x))
        self.scores.update(logits.float(), y)
        self.seen.update(len(y))
        self.log("val_loss", F.cross_entropy(logits, y))
        self.log("val_index", float(batch_idx), reduce_fx="sum", sync_dist=True)
        self.log("val_seen", self.seen)
        self.log_dict(self.scores)

    def on_validation_epoch_end(self):
        self.log("val_logits", self.all_gather(torch.cat(self.logits)).float().sum())
        self.logits.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def train_dataloader(self):
        """Two steps of 6 micro-batches, and a third of one whole micro-batch and a short one."""
        return DataLoader(samples(54), batch_size=4, shuffle=self.shuffle)

    def val_dataloader(self):
        return DataLoader(samples(27, 1), batch_size=4)


class Classifier(Steps, L.LightningModule):
    pass


class OldClassifier(Steps, PACKAGES["pytorch_lightning"].LightningModule):
    pass


def rows_logger(package):
    class Rows(package.loggers.Logger):
        name, version = "rows", 0

        def __init__(self):
            super().__init__()
            self.rows = []

        def log_hyperparams(self, params):
            pass

        def log_metrics(self, metrics, step=None):
            self.rows.append({**metrics, "step": step})

    return Rows()


def trainer(folder, package=L, **changes):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    defaults = {
        "default_root_dir": folder,
        "accelerator": "cpu",
        "devices": ranks,
        "strategy": "ddp" if ranks > 1 else "auto",
        "accumulate_grad_batches": accumulation(),
        "max_epochs": 2,
        "gradient_clip_val": 0.5,
        "log_every_n_steps": 1,
        "logger": rows_logger(package),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(
            isinstance(each, package.callbacks.Checkpoint) for each in changes.get("callbacks", ())
        ),
    }
    return package.Trainer(**defaults | changes)


def fit(folder, make=Classifier, resume=None, exact=True, options=None, callbacks=list, package=L, **changes):
    """The bits at the end, and all that was logged."""
    package.seed_everything(0)
    module, fitter = make(), trainer(folder, package, callbacks=callbacks(), **changes)
    if exact:
        instep.make_exact(fitter, **options or {})
    fitter.fit(module, ckpt_path=resume)
    return {
        "bits": instep.fingerprint(module, fitter.optimizers[0]),
        "weights": torch.cat([each.detach().flatten() for each in module.parameters()]).tolist(),
        "logs": fitter.logger.rows,
        "steps": fitter.global_step,
    }
