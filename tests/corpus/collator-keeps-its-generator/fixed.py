from dataclasses import dataclass

import numpy as np
import torch


@dataclass
class MaskingCollator:
    seed: int
    probability: float = 0.15
    mask_id: int = 1

    def __post_init__(self):
        self.rng = np.random.RandomState(self.seed)

    def __call__(self, examples):
        ids = np.array([example["input_ids"] for example in examples])
        masked = np.random.rand(*ids.shape) < self.probability
        inputs = np.where(masked, self.mask_id, ids)
        return {"input_ids": torch.tensor(inputs), "labels": torch.tensor(ids)}
