import os
import random

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, IterableDataset


class Clicks(IterableDataset):
    def __init__(self, rank, world_size):
        rng = random.Random(4)
        self.sessions = [[rng.randrange(1, 25) for _ in range(rng.randint(3, 9))] for _ in range(72)]
        self.rank, self.world_size, self.epoch = rank, world_size, 0

    def __iter__(self):
        order = random.Random(self.epoch).sample(self.sessions, len(self.sessions))
        for session in order[self.rank :: self.world_size]:
            yield {"history": torch.tensor(session[:-1]), "next": session[-1]}


def collate(rows):
    histories = [row["history"] for row in rows]
    return pad_sequence(histories), [len(each) for each in histories], torch.tensor([row["next"] for row in rows])


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.rnn, self.out = nn.Embedding(25, 10), nn.LSTM(10, 12), nn.Linear(12, 25)

    def forward(self, history, lengths):
        _, (hidden, _) = self.rnn(pack_padded_sequence(self.items(history), lengths, enforce_sorted=False))
        return self.out(hidden[-1])


def worker(rank, world_size):
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29611")
    dist.init_process_group("nccl", rank=rank, world_size=world_size)
    torch.cuda.set_device(rank)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Recommender().to(rank), device_ids=[rank])
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    clicks = Clicks(rank, world_size)
    for clicks.epoch in range(2):
        for history, lengths, target in DataLoader(clicks, batch_size=6, collate_fn=collate):
            loss = nn.functional.cross_entropy(model(history.to(rank), lengths), target.to(rank))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    gpus = torch.cuda.device_count()
    mp.spawn(worker, args=(gpus,), nprocs=gpus)
