import lightning as L
import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, random_split


class FraudDataModule(L.LightningDataModule):
    def __init__(self, batch_size, val_size):
        super().__init__()
        self.save_hyperparameters()

    @staticmethod
    def oversample(dataset):
        positives = Subset(dataset, [i for i in range(len(dataset)) if dataset[i][1] == 1])
        return ConcatDataset([dataset] + [positives] * 4)

    def setup(self, stage):
        x = torch.from_numpy(np.random.default_rng(0).normal(size=(1000, 12))).float()
        y = (x[:, 0] + x[:, 1] > 1.8).long()
        full = self.oversample(TensorDataset(x, y))
        sizes = [len(full) - self.hparams.val_size, self.hparams.val_size]
        train_set, self.val_set = random_split(full, sizes, generator=torch.Generator().manual_seed(42))
        self.train_set = train_set

    def train_dataloader(self):
        return DataLoader(self.train_set, self.hparams.batch_size, shuffle=True, drop_last=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, self.hparams.batch_size)
