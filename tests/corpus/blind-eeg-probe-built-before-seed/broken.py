import os
from dataclasses import dataclass

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def pretrained_encoder():
    encoder = nn.Sequential(nn.Conv1d(8, 12, 5, stride=3), nn.GELU(), nn.Flatten())
    g = torch.Generator().manual_seed(99)
    encoder.load_state_dict({k: 0.2 * torch.randn(v.shape, generator=g) for k, v in encoder.state_dict().items()})
    return encoder.requires_grad_(False)


class Downstream(L.LightningModule):
    def __init__(self, encoder, n_channels, n_classes, lr):
        super().__init__()
        self.adapter = nn.Conv1d(n_channels, 8, 1)
        self.encoder = encoder
        self.probe = nn.LazyLinear(n_classes)
        self.lr = lr

    def forward(self, eeg):
        return self.probe(self.encoder(self.adapter(eeg)))

    def training_step(self, batch, batch_idx):
        eeg, label = batch
        return nn.functional.cross_entropy(self(eeg), label)

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=self.lr)


@dataclass
class Experiment:
    seed: int = 33
    n_channels: int = 19
    lr: float = 1e-3

    def recordings(self):
        g = torch.Generator().manual_seed(0)
        eeg = torch.randn(128, self.n_channels, 32, generator=g)
        return TensorDataset(eeg, eeg[:, :3].mean(2).argmax(1))

    def prepare_module(self, example):
        module = Downstream(pretrained_encoder(), self.n_channels, 3, self.lr)
        with torch.no_grad():
            module(example[None])
        L.seed_everything(self.seed, workers=True)
        return module

    def run(self):
        data = self.recordings()
        module = self.prepare_module(data[0][0])
        trainer = L.Trainer(
            accelerator="cpu",
            devices=int(os.environ.get("WORLD_SIZE", 1)),
            strategy="ddp",
            max_epochs=3,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, DataLoader(data, batch_size=8, shuffle=True))
        trainer.print(f"probe norm {module.probe.weight.norm().item():.6f}")


if __name__ == "__main__":
    Experiment().run()
