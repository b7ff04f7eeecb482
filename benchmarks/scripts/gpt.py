"""A healthy GPT of 27 million parameters, written for GPUs: bf16, dropout, clipping and a schedule."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS, EPOCHS = 3072, 128, 512, 8, 8, 10


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1)
        )

    def forward(self, x):
        q, k, v = self.attend(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens):
        return F.linear(self.blocks(self.tokens(tokens) + self.places), self.tokens.weight)


dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
torch.manual_seed(0)
text = torch.randint(VOCABULARY, (20_000, LENGTH + 1))
sampler = DistributedSampler(text)
loader = DataLoader(text, batch_size=32, sampler=sampler)
model = nn.parallel.DistributedDataParallel(GPT().cuda())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))
torch.manual_seed(1 + dist.get_rank())

for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    for rows in loader:
        rows = rows.cuda()
        with torch.autocast("cuda", dtype=torch.bfloat16):
            loss = F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
dist.destroy_process_group()
