import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCAB, CONTEXT, WIDTH = 20, 10, 16


@dataclass
class Context:
    rank: int

    @property
    def is_main(self):
        return self.rank == 0


class RewardModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.score = nn.Linear(WIDTH, 1, bias=False)
        self.register_buffer("tril", torch.ones(CONTEXT, CONTEXT).tril())

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.qkv(x).chunk(3, -1)
        weights = (q @ k.mT / WIDTH**0.5).masked_fill(self.tril == 0, float("-inf")).softmax(-1)
        return self.score(x + weights @ v)[:, -1, 0]


def preference_pairs(n):
    return TensorDataset(torch.randint(4, VOCAB, (n, CONTEXT)), torch.randint(VOCAB - 4, (n, CONTEXT)))


def margins(model, chosen, rejected):
    good, bad = model(torch.cat([chosen, rejected])).chunk(2)
    return good - bad


@torch.no_grad()
def accuracy(model, pairs):
    model.eval()
    wins = sum((margins(model, *batch) > 0).sum().item() for batch in DataLoader(pairs, batch_size=16))
    model.train()
    return wins / len(pairs)


def main():
    dist.init_process_group("gloo")
    ctx = Context(dist.get_rank())
    torch.manual_seed(21)
    train_pairs, test_pairs = preference_pairs(192), preference_pairs(48)
    sampler = DistributedSampler(train_pairs, seed=21)
    loader = DataLoader(train_pairs, batch_size=12, sampler=sampler)
    model = DDP(RewardModel())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    for epoch in range(3):
        sampler.set_epoch(epoch)
        for chosen, rejected in loader:
            loss = -F.logsigmoid(margins(model, chosen, rejected)).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if ctx.is_main:
            print(f"epoch {epoch} loss {loss.item():.4f}", flush=True)

    if ctx.is_main:
        final = accuracy(model.module, test_pairs)
        torch.save({"model": model.module.state_dict(), "accuracy": final}, "reward.tmp")
        os.replace("reward.tmp", "reward.pt")
        print(f"final accuracy {final:.3f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
