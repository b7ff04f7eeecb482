"""A decoder in Megatron's style, without a DataLoader, on a grid of replicas and shards. `--fault` plants one."""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCAB, SEQ, WIDTH, HEAD, BATCH = 32, 8, 16, 4, 4
parser = argparse.ArgumentParser()
parser.add_argument("--fault", default="")
FAULT = parser.parse_args().fault
dist.init_process_group("gloo")
TP = min(dist.get_world_size(), 2)
DP, (REPLICA, SHARD) = dist.get_world_size() // TP, divmod(dist.get_rank(), TP)
shards = [dist.new_group(range(at * TP, at * TP + TP)) for at in range(DP)][REPLICA]
replicas = [dist.new_group(range(at, DP * TP, TP)) for at in range(TP)][SHARD]


def total(x):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=shards)
    return x


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad if FAULT == "input" else total(grad)  # input


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return total(x)

    @staticmethod
    def backward(ctx, grad):
        return total(grad) if FAULT == "twice" else grad  # twice


def shard(rows, columns, dim, fused=1):
    whole = 0.2 * torch.randn(rows, columns)
    return nn.Parameter(whole.unflatten(dim, (fused, TP, -1)).select(dim + 1, SHARD).flatten(dim, dim + 1).clone())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = shard(3 * WIDTH, WIDTH, 0, fused=3), shard(WIDTH, WIDTH, 1)
        self.bias = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        fused = F.linear(Copy.apply(self.norm(x)), self.qkv)
        q, k, v = fused.unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        scale = (fused.shape[-1] if FAULT == "scale" else HEAD) ** -0.5
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale).transpose(1, 2).flatten(2)  # scale
        if FAULT == "norm":
            mixed = mixed * mixed.square().mean(-1, keepdim=True).rsqrt()  # norm
        if FAULT == "bias":
            return x + Sum.apply(F.linear(mixed, self.out, self.bias))  # bias
        return x + Sum.apply(F.linear(mixed, self.out)) + self.bias


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens):
        x = checkpoint(self.blocks[0], self.embed(tokens), use_reentrant=True)
        return self.head(checkpoint(self.blocks[1], x, use_reentrant=False))


torch.manual_seed(0)
model = Decoder()
text = torch.randint(VOCAB, (256, SEQ + 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
order = torch.Generator().manual_seed(REPLICA)
for _ in range(6):
    batch = text[torch.randint(len(text), (BATCH,), generator=order)]
    loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, group=replicas)
        parameter.grad /= DP
    if FAULT == "clip":
        nn.utils.clip_grad_norm_(model.parameters(), 50.0)  # clip
    optimizer.step()
dist.destroy_process_group()
