import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Sampler

VOCAB, PAD = 30, 0


class LengthBucketBatches(Sampler):
    """Puts samples of about the same length into one batch, and deals the batches out to the ranks."""

    def __init__(self, lengths, batch_size, seed):
        self.lengths, self.batch_size, self.seed = lengths, batch_size, seed
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.lengths) // (self.batch_size * self.world_size)

    def __iter__(self):
        rng = random.Random(self.seed + self.epoch)
        order = list(range(len(self.lengths)))
        rng.shuffle(order)
        order = sorted(order[: len(self) * self.batch_size * self.world_size], key=lambda i: self.lengths[i] // 4)
        batches = [order[i : i + self.batch_size] for i in range(0, len(order), self.batch_size)]
        rng.shuffle(batches)
        return iter(batches[self.rank :: self.world_size])


def collate(samples):
    return pad_sequence(samples, batch_first=True, padding_value=PAD)


class SFTWorker:
    def __init__(self, seed=9, epochs=4):
        torch.manual_seed(seed)
        self.epochs = epochs
        lengths = torch.randint(6, 22, (128,)).tolist()
        samples = [torch.randint(1, 5, (n,)).cumsum(0) % (VOCAB - 1) + 1 for n in lengths]
        self.loader = DataLoader(samples, batch_sampler=LengthBucketBatches(lengths, 8, seed), collate_fn=collate)
        model = nn.Sequential(nn.Embedding(VOCAB, 16), nn.LayerNorm(16), nn.Linear(16, VOCAB))
        self.model = nn.parallel.DistributedDataParallel(model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2)

    def train_step(self, tokens):
        labels = tokens[:, 1:]
        count = (labels != PAD).sum()
        dist.all_reduce(count)
        total = F.cross_entropy(self.model(tokens[:, :-1]).mT, labels, ignore_index=PAD, reduction="sum")
        self.optimizer.zero_grad()
        (total * dist.get_world_size() / count).backward()
        self.optimizer.step()

    def run(self):
        for epoch in range(self.epochs):
            if hasattr(self.loader.batch_sampler, "set_epoch"):
                self.loader.batch_sampler.set_epoch(epoch)
            widths = []
            for tokens in self.loader:
                self.train_step(tokens)
                widths.append(tokens.shape[1])
            if dist.get_rank() == 0:
                print(f"epoch {epoch} padded lengths {widths}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    SFTWorker().run()
    dist.barrier()
    dist.destroy_process_group()
