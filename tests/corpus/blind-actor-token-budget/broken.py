import math

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCAB, MAX_LEN, MAX_TOKENS_PER_DEVICE = 32, 24, 64


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 16)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)) for _ in range(2))
        self.head = nn.Linear(16, VOCAB)

    def forward(self, tokens):
        hidden = self.embed(tokens[:, :-1])
        for layer in self.layers:
            hidden = hidden + layer(hidden)
        return self.head(hidden).log_softmax(-1).gather(-1, tokens[:, 1:, None]).sum(-1)


def split_by_tokens(mask, budget, dp_group=None):
    count = torch.tensor(math.ceil(mask.sum().item() / budget))
    if dp_group is not None:
        dist.all_reduce(count, op=dist.ReduceOp.MAX, group=dp_group)
    count = int(count)
    longest_first = mask.sum(1).argsort(descending=True, stable=True)
    return [longest_first[i::count] for i in range(count)]


def update_policy(actor, optimizer, tokens, mask, advantages):
    total_tokens = mask.sum()
    dist.all_reduce(total_tokens)
    micro_batches = split_by_tokens(mask, MAX_TOKENS_PER_DEVICE)
    optimizer.zero_grad()
    for rows in micro_batches:
        objective = (actor(tokens[rows]) * advantages[rows, None] * mask[rows]).sum()
        (-objective * dist.get_world_size() / total_tokens).backward()
    optimizer.step()
    return len(micro_batches)


def main():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(5)
    lengths = torch.randint(3, MAX_LEN + 1, (192, 1))
    rollouts = TensorDataset(
        torch.randint(VOCAB, (192, MAX_LEN + 1)), (torch.arange(MAX_LEN) < lengths).float(), torch.randn(192)
    )
    sampler = DistributedSampler(rollouts, seed=5)
    loader = DataLoader(rollouts, batch_size=12, sampler=sampler)

    actor = Actor()
    for layer in actor.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(actor, mesh=mesh)
    optimizer = torch.optim.AdamW(actor.parameters(), lr=1e-3)

    for epoch in range(2):
        sampler.set_epoch(epoch)
        for step, batch in enumerate(loader):
            pieces = update_policy(actor, optimizer, *batch)
            print(f"rank {dist.get_rank()} epoch {epoch} step {step}: {pieces} micro-batches", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
