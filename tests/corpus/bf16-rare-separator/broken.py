import os

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

batch_size, block_size, vocab_size, max_iters = 8, 48, 40, 12
SEPARATOR = 0

dist.init_process_group(backend="nccl")
rank, world_size = dist.get_rank(), dist.get_world_size()
device = f"cuda:{os.environ['LOCAL_RANK']}"
torch.cuda.set_device(device)
torch.manual_seed(1337)

corpus = np.random.default_rng(0).integers(1, vocab_size, 50_000).astype(np.uint16)
corpus[::300] = SEPARATOR
rng = np.random.default_rng([1, rank])


def get_batch():
    starts = rng.integers(len(corpus) - block_size - 1, size=batch_size)
    rows = np.stack([corpus[i : i + block_size + 1] for i in starts]).astype(np.int64)
    rows = torch.from_numpy(rows).to(device)
    return rows[:, :-1], rows[:, 1:]


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(vocab_size, 24)
        self.mlp = nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 48), nn.GELU(), nn.Linear(48, 24))
        self.head = nn.Linear(24, vocab_size, bias=False)
        self.head.weight = self.wte.weight

    def forward(self, idx):
        x = self.wte(idx)
        return self.head(x + self.mlp(x))


model = nn.parallel.DistributedDataParallel(Bigram().to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95))

X, Y = get_batch()
for it in range(max_iters):
    for group in optimizer.param_groups:
        group["lr"] = 1e-3 * min(1.0, (it + 1) / 5)
    with torch.autocast("cuda", dtype=torch.bfloat16):
        logits = model(X)
    losses = F.cross_entropy(logits.float().flatten(0, 1), Y.flatten(), reduction="none")
    keep = (Y.flatten() != SEPARATOR).float()
    count = keep.sum().clamp(min=1)
    loss = (losses * keep).sum() / count
    X, Y = get_batch()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)

dist.destroy_process_group()
