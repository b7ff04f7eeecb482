import itertools

import numpy as np
import torch
from torch.utils import data

from . import comm


class TrainingSampler(data.Sampler):
    def __init__(self, size, seed):
        self._size, self._seed = size, seed
        self._rank, self._world_size = comm.get_rank(), comm.get_world_size()

    def __iter__(self):
        yield from itertools.islice(self._infinite_indices(), self._rank, None, self._world_size)

    def _infinite_indices(self):
        g = torch.Generator()
        g.manual_seed(self._seed)
        while True:
            yield from torch.randperm(self._size, generator=g).tolist()


class MapDataset(data.Dataset):
    def __init__(self, dicts):
        self._dicts = dicts

    def __len__(self):
        return len(self._dicts)

    def __getitem__(self, idx):
        record = self._dicts[idx]
        image, box = record["image"], record["box"]
        if np.random.uniform() < 0.5:
            image, box = image[:, :, ::-1], 1 - box
        return {"image": torch.as_tensor(image.copy()), "box": torch.as_tensor(box)}


def load_dicts(count):
    rs = np.random.RandomState(0)
    return [{"image": rs.rand(3, 8, 8).astype("f"), "box": rs.rand(4).astype("f")} for _ in range(count)]


def trivial_batch_collator(batch):
    return batch


def build_train_loader(cfg):
    dataset = MapDataset(load_dicts(1200))
    sampler = TrainingSampler(len(dataset), seed=cfg.SEED)
    batch_sampler = data.BatchSampler(sampler, cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size(), drop_last=True)
    return data.DataLoader(dataset, batch_sampler=batch_sampler, num_workers=2, collate_fn=trivial_batch_collator)
