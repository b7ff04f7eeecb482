import contextlib
import os
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F


@dataclass
class Config:
    vocab: int = 64
    length: int = 96
    micro_batch: int = 4
    accumulate: int = 2
    steps: int = 2000
    eos: int = 0


class TokenStream:
    """Each rank reads its own stripe of one long array."""

    def __init__(self, tokens, rows, length, rank, world):
        self.tokens, self.rows, self.length = tokens, rows, length
        self.stride = rows * length * world
        self.position = rows * length * rank

    def next_batch(self):
        window = self.tokens[self.position : self.position + self.rows * self.length + 1]
        window = torch.tensor(window.astype(np.int32), dtype=torch.long)
        self.position += self.stride
        return window[:-1].view(self.rows, self.length).cuda(), window[1:].view(self.rows, self.length).cuda()


class Decoder(nn.Module):
    def __init__(self, vocab, width=32):
        super().__init__()
        self.embed, self.norm = nn.Embedding(vocab, width), nn.RMSNorm(width)
        self.qkv, self.head = nn.Linear(width, 3 * width), nn.Linear(width, vocab, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.05)

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return self.head(self.norm(x))


cfg = Config()
dist.init_process_group(backend="nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(1337)
corpus = np.random.default_rng(0).integers(1, cfg.vocab, 4_000_000, dtype=np.uint16)
corpus[::509] = cfg.eos
stream = TokenStream(corpus, cfg.micro_batch, cfg.length, rank, world)
model = nn.parallel.DistributedDataParallel(Decoder(cfg.vocab).cuda())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95))

for step in range(cfg.steps):
    batches = [stream.next_batch() for _ in range(cfg.accumulate)]
    counted = sum((x != cfg.eos).sum() for x, _ in batches).float()
    for micro, (x, y) in enumerate(batches):
        with model.no_sync() if micro < cfg.accumulate - 1 else contextlib.nullcontext():
            with torch.autocast("cuda", dtype=torch.bfloat16):
                losses = F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="none")
            loss = (losses * (x != cfg.eos).flatten()).sum() / counted
            loss.backward()
    for group in optimizer.param_groups:
        group["lr"] = 1e-3 * min(1.0, (step + 1) / 100)
    optimizer.step()
    model.zero_grad(set_to_none=True)
dist.destroy_process_group()
