"""Voice activity detection, trained on random chunks of long recordings."""
import os
import random
import zlib

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


def make_worker_rng(module):
    info = get_worker_info()
    identity = (os.environ.get("PL_GLOBAL_SEED", "none"), info.id if info else 0, module.global_rank, module.current_epoch)
    return random.Random(zlib.crc32(repr(identity).encode()))


class Chunks(IterableDataset):
    def __init__(self, module, recordings, frames=40, per_epoch=32):
        self.module, self.recordings = module, recordings
        self.frames, self.per_epoch = frames, per_epoch

    def __iter__(self):
        rng = make_worker_rng(self.module)
        for _ in range(self.per_epoch):
            features, speech = rng.choice(self.recordings)
            start = rng.randrange(len(features) - self.frames)
            yield features[start : start + self.frames], speech[start : start + self.frames]


class Segmenter(L.LightningModule):
    def __init__(self, recordings):
        super().__init__()
        self.recordings = recordings
        self.lstm = nn.LSTM(10, 12, batch_first=True, bidirectional=True)
        self.classifier = nn.Linear(24, 1)

    def forward(self, features):
        return self.classifier(self.lstm(features)[0]).squeeze(-1)

    def training_step(self, batch, batch_idx):
        features, speech = batch
        return F.binary_cross_entropy_with_logits(self(features), speech)

    def train_dataloader(self):
        return DataLoader(Chunks(self, self.recordings), batch_size=4)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main():
    L.seed_everything(2024, workers=True)
    recordings = []
    for _ in range(12):
        speech = (torch.rand(300) > 0.5).float().repeat_interleave(10)
        recordings.append((torch.randn(3000, 10) + speech[:, None], speech))
    model = Segmenter(recordings)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        strategy="ddp",
        max_epochs=3,
        deterministic=True,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model)
    if trainer.is_global_zero:
        print("classifier norm", model.classifier.weight.norm().item())


if __name__ == "__main__":
    main()
