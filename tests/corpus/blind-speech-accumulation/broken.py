"""Train a small keyword spotter on filterbank features."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

log = logging.getLogger(__name__)


@dataclass
class Config:
    max_epoch: int = 3
    batch_size: int = 4
    accum_grad: int = 4
    grad_clip: float = 5.0
    lr: float = 2e-3
    seed: int = 17


class Spotter(nn.Module):
    def __init__(self, mels=12, width=24, words=6):
        super().__init__()
        self.subsample = nn.Conv1d(mels, width, 3, stride=2)
        self.encoder = nn.GRU(width, width, batch_first=True)
        self.drop = nn.Dropout(0.1)
        self.out = nn.Linear(width, words)

    def forward(self, speech, word):
        hidden, _ = self.encoder(self.subsample(speech).relu().transpose(1, 2))
        return nn.functional.cross_entropy(self.out(self.drop(hidden.mean(1))), word)


class Trainer:
    def __init__(self, cfg, model):
        self.cfg = cfg
        self.model = model
        self.optim = torch.optim.Adam(model.parameters(), lr=cfg.lr)

    def train_epoch(self, loader, epoch):
        accum = self.cfg.accum_grad
        loader.sampler.set_epoch(epoch)
        for index, (speech, word) in enumerate(loader):
            context = self.model.no_sync if index % accum else nullcontext
            with context():
                loss = self.model(speech, word)
                (loss / accum).backward()
            self.update(index)
        log.info("rank %d epoch %d loss %.4f", dist.get_rank(), epoch, loss.item())

    def update(self, index):
        if (index + 1) % self.cfg.accum_grad == 0:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.cfg.grad_clip)
            self.optim.step()
            self.optim.zero_grad()


def main():
    logging.basicConfig(level=logging.INFO)
    cfg = Config()
    dist.init_process_group("gloo")
    torch.manual_seed(cfg.seed)
    words = torch.randint(6, (192,))
    corpus = TensorDataset(torch.randn(6, 12, 1)[words] + torch.randn(192, 12, 21), words)
    loader = DataLoader(corpus, batch_size=cfg.batch_size, sampler=DistributedSampler(corpus, seed=cfg.seed))
    trainer = Trainer(cfg, DistributedDataParallel(Spotter()))
    torch.manual_seed(cfg.seed + 1 + dist.get_rank())
    for epoch in range(cfg.max_epoch):
        trainer.train_epoch(loader, epoch)


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
