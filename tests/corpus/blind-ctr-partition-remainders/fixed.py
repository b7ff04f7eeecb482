import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

FIELDS, BUCKETS = 5, 200


def load_table(seed):
    g = torch.Generator().manual_seed(seed)
    table = {}
    for day, rows in {"0301": 88, "0302": 116, "0303": 84, "0304": 96}.items():
        ids = torch.randint(BUCKETS, (rows, FIELDS), generator=g)
        table[day] = (ids, (ids[:, 0] % 3 == 0).float())
    return table


class ClickLog(IterableDataset):
    """Reads the partitions in date order."""

    def __init__(self, table, batch_size):
        self.table = table
        self.batch_size = batch_size
        self.rank, self.world = dist.get_rank(), dist.get_world_size()

    def rows_of(self, count):
        share = count // (self.batch_size * self.world) * self.batch_size
        rows = list(range(self.rank * share, (self.rank + 1) * share))
        rows += range(share * self.world + self.rank, count - count % self.world, self.world)
        return rows

    def __iter__(self):
        for day in sorted(self.table):
            ids, clicks = self.table[day]
            for row in self.rows_of(len(ids)):
                yield ids[row], clicks[row]


class DeepFM(nn.Module):
    def __init__(self, dim=8):
        super().__init__()
        self.embedding = nn.Embedding(BUCKETS, dim)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.deep = nn.Sequential(nn.Flatten(), nn.Linear(FIELDS * dim, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, ids):
        e = self.embedding(ids)
        pairs = 0.5 * (e.sum(1).square() - e.square().sum(1)).sum(1)
        return pairs + self.deep(e).squeeze(1)


def train(args):
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(args.seed)
    model = nn.parallel.DistributedDataParallel(DeepFM().to(device))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    loader = DataLoader(ClickLog(load_table(args.seed), args.batch_size), batch_size=args.batch_size)
    for epoch in range(args.num_epochs):
        for ids, clicks in loader:
            loss = nn.functional.binary_cross_entropy_with_logits(model(ids.to(device)), clicks.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        dist.barrier()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: logloss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--num_epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=7)
    train(parser.parse_args())
