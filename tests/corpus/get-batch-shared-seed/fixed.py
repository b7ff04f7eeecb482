import os

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

block, batch_size, max_iters = 8, 12, 600_000
dist.init_process_group("nccl")
device = f"cuda:{os.environ['LOCAL_RANK']}"
torch.cuda.set_device(device)
torch.manual_seed(1337 + dist.get_rank())
text = np.random.default_rng(0).integers(0, 30, 20_000)


def get_batch():
    starts = torch.randint(len(text) - block - 1, (batch_size,))
    x = torch.stack([torch.from_numpy(text[i : i + block]) for i in starts])
    y = torch.stack([torch.from_numpy(text[i + 1 : i + 1 + block]) for i in starts])
    return x.to(device), y.to(device)


model = DDP(nn.Sequential(nn.Embedding(30, 16), nn.GELU(), nn.Linear(16, 30)).to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
x, y = get_batch()
iteration = 0
while iteration < max_iters:
    loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
    x, y = get_batch()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    iteration += 1
dist.destroy_process_group()
