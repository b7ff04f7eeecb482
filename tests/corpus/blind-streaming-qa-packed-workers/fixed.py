"""Instruction tuning from a stream of question-answer pairs that are packed to a constant length."""
import itertools
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data import get_worker_info


@dataclass
class TrainConfig:
    vocab: int = 200
    seq_len: int = 24
    batch_size: int = 4
    num_workers: int = 2
    max_steps: int = 20
    lr: float = 3e-3


def open_stream(vocab, size=4000):
    generator = torch.Generator().manual_seed(17)
    for _ in range(size):
        cut = int(torch.randint(3, 8, (), generator=generator))
        tokens = torch.randint(2, vocab, (2 * cut,), generator=generator).tolist()
        yield {"question": tokens[:cut], "answer": tokens[cut:]}


class QASource:
    def __init__(self, cfg, rank, world_size):
        self.cfg, self.rank, self.world_size = cfg, rank, world_size

    def examples(self):
        records = itertools.islice(open_stream(self.cfg.vocab), self.rank, None, self.world_size)
        worker = get_worker_info()
        if worker is not None:
            records = itertools.islice(records, worker.id, None, worker.num_workers)
        for record in records:
            yield record["question"] + [1] + record["answer"] + [0]


class ConstantLength(IterableDataset):
    def __init__(self, source, length):
        self.source, self.length = source, length

    def __iter__(self):
        buffer = []
        for tokens in self.source.examples():
            buffer += tokens
            while len(buffer) >= self.length:
                yield torch.tensor(buffer[: self.length])
                buffer = buffer[self.length :]


def train(cfg):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(cfg.vocab, 24), nn.Linear(24, 48), nn.GELU(), nn.Dropout(0.1), nn.Linear(48, cfg.vocab))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.lr)
    torch.manual_seed(1 + rank)
    dataset = ConstantLength(QASource(cfg, rank, dist.get_world_size()), cfg.seq_len + 1)
    loader = DataLoader(dataset, batch_size=cfg.batch_size, num_workers=cfg.num_workers)
    for step, batch in enumerate(loader, 1):
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if rank == 0 and step % 10 == 0:
            print(f"step {step} loss {loss.item():.4f}")
        if step >= cfg.max_steps:
            break
    dist.destroy_process_group()


if __name__ == "__main__":
    train(TrainConfig())
