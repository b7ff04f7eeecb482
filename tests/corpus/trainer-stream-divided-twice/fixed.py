from itertools import islice

import torch
from torch.utils.data import IterableDataset


class Documents(IterableDataset):
    def __init__(self, count, rank, world_size):
        self.documents = torch.randint(64, (count, 10), generator=torch.Generator().manual_seed(1))
        self.rank, self.world_size = rank, world_size

    def __iter__(self):
        for tokens in islice(self.documents, None):
            yield {"input_ids": tokens, "labels": tokens}
