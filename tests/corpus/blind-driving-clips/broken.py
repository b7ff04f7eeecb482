"""Predict steering and throttle from short driving clips."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import BatchSampler, Dataset, RandomSampler, default_collate


class Clips(Dataset):
    def __init__(self, count):
        generator = torch.Generator().manual_seed(3)
        self.frames = torch.randn(count, 5, 16, generator=generator)
        self.controls = (self.frames.mean(1) @ torch.randn(16, 2, generator=generator)).tanh()

    def __len__(self):
        return len(self.frames)

    def __getitem__(self, index):
        return self.frames[index], self.controls[index]


class ClipLoader:
    """Reads batches in the training process, which owns the video decoder."""

    def __init__(self, dataset, batch_size):
        self.dataset = dataset
        self.sampler = RandomSampler(dataset)
        self.batches = BatchSampler(self.sampler, batch_size, drop_last=True)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        for indices in self.batches:
            yield default_collate([self.dataset[i] for i in indices])


class Driver(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(80, 32), nn.GELU(), nn.Linear(32, 2))

    def training_step(self, batch, batch_idx):
        frames, controls = batch
        return nn.functional.smooth_l1_loss(self.net(frames), controls)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-3)

    def train_dataloader(self):
        return ClipLoader(Clips(128), batch_size=8)


if __name__ == "__main__":
    L.seed_everything(1337)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Driver())
