from pathlib import Path

import numpy as np
from torch.utils.data import Dataset


class Clips(Dataset):
    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, i):
        return np.load(self.files[i]), int(self.files[i].stem) % 3


class Corpus:
    def __init__(self, root):
        self.files = sorted(Path(root).glob("*.npy"))

    @staticmethod
    def prepare(root):
        Path(root).mkdir(exist_ok=True)
        for i in range(120):
            np.save(Path(root, f"{i:04}.npy"), np.random.default_rng(i).normal(size=20).astype("float32"))

    def split(self):
        held = self.files[::5]
        return Clips(sorted(set(self.files) - set(held))), Clips(held)
