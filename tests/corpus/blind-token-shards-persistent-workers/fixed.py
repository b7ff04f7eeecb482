"""Multi-epoch language-model pretraining from shuffled token shards."""
import argparse
import multiprocessing
import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class ShardStream(IterableDataset):
    def __init__(self, shards, seed, rank, world_size):
        self.shards, self.seed = shards, seed
        self.rank, self.world_size = rank, world_size
        self.epoch = multiprocessing.Value("i", 0)

    def set_epoch(self, epoch):
        self.epoch.value = epoch

    def __iter__(self):
        rng = random.Random(self.seed + self.epoch.value)
        plan = [(shard, rng.sample(range(len(rows)), len(rows))) for shard, rows in enumerate(self.shards)]
        rng.shuffle(plan)
        plan = plan[self.rank :: self.world_size]
        info = get_worker_info()
        if info is not None:
            plan = plan[info.id :: info.num_workers]
        for shard, order in plan:
            for row in order:
                yield self.shards[shard][row]


class LanguageModel(nn.Module):
    def __init__(self, vocab, width=24):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.drop = nn.Dropout(0.1)
        self.out = nn.Linear(width, vocab)

    def forward(self, tokens):
        return self.out(self.drop(self.lstm(self.embed(tokens))[0]))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=42)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(args.seed)
    shards = [torch.randint(0, 100, (8, 17)) for _ in range(8)]
    model = nn.parallel.DistributedDataParallel(LanguageModel(100))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    torch.manual_seed(args.seed + 1 + rank)
    stream = ShardStream(shards, args.seed, rank, dist.get_world_size())
    loader = DataLoader(stream, batch_size=4, num_workers=args.workers, persistent_workers=args.workers > 0)
    for epoch in range(args.epochs):
        stream.set_epoch(epoch)
        for tokens in loader:
            loss = F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if rank == 0:
            print(f"epoch {epoch} loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
