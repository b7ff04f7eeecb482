"""Masked-token pretraining on multichannel sequences."""
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

CONFIG = {"seed": 7, "tokens": 24, "patch": 4, "masked": 8, "batch": 4, "workers": 2, "epochs": 3}


class MaskingTokenizer:
    def __init__(self, patch, masked):
        self.patch, self.masked = patch, masked
        self.rng = None

    def reset(self, *key):
        self.rng = np.random.default_rng(key)

    def __call__(self, series):
        target = series.reshape(-1, self.patch)
        mask = np.zeros(len(target), dtype=bool)
        mask[self.rng.permutation(len(target))[: self.masked]] = True
        return np.where(mask[:, None], np.float32(0), target), target, mask


class WindowSampler(IterableDataset):
    def __init__(self, series, cf):
        self.series, self.seed = series, cf["seed"]
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.tokenizer = MaskingTokenizer(cf["patch"], cf["masked"])
        self.advance(0)

    def advance(self, epoch):
        self.epoch = epoch
        self.order = np.random.default_rng([self.seed, epoch]).permutation(len(self.series))
        self.tokenizer.reset(self.seed, epoch, 1 + self.rank)

    def workset(self):
        mine = self.order[self.rank :: self.world]
        info = get_worker_info()
        if info is None:
            return mine
        return mine[info.id :: info.num_workers]

    def __iter__(self):
        for index in self.workset():
            yield self.tokenizer(self.series[index])


class Trainer:
    def __init__(self, cf):
        self.cf = cf
        torch.manual_seed(cf["seed"])
        size = cf["tokens"] * cf["patch"]
        series = np.random.default_rng(1234).normal(size=(64, size)).cumsum(1).astype(np.float32) / 8
        self.dataset = WindowSampler(series, cf)
        self.loader = DataLoader(self.dataset, batch_size=cf["batch"], num_workers=cf["workers"])
        net = nn.Sequential(nn.Conv1d(cf["patch"], 16, 5, padding=2), nn.GELU(), nn.Conv1d(16, cf["patch"], 3, padding=1))
        self.model = nn.parallel.DistributedDataParallel(net)
        self.optimizer = torch.optim.AdamW(net.parameters(), lr=3e-3)
        torch.manual_seed(cf["seed"] + 1 + dist.get_rank())

    def run(self):
        for epoch in range(self.cf["epochs"]):
            self.dataset.advance(epoch)
            for source, target, mask in self.loader:
                prediction = self.model(source.transpose(1, 2)).transpose(1, 2)
                loss = (prediction - target)[mask].square().mean()
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
            if dist.get_rank() == 0:
                print(f"epoch {epoch} loss {loss.item():.4f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    Trainer(CONFIG).run()
    dist.destroy_process_group()
