import os

import torch
import torch.distributed as dist
from loader import DataLoaderLite
from torch import nn
from torch.nn import functional as F


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.qkv, self.lm_head = nn.Embedding(96, 16), nn.Linear(16, 48), nn.Linear(16, 96)

    def forward(self, idx, targets):
        x = self.wte(idx)
        x = x + F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True)
        return F.cross_entropy(self.lm_head(x).flatten(0, 1), targets.flatten())


dist.init_process_group(backend="nccl")
rank, local_rank, world_size = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
device = f"cuda:{local_rank}"
torch.cuda.set_device(device)
torch.manual_seed(1337)
B, T, max_steps = 4, 16, 19073
grad_accum_steps = 256 // (B * T * world_size)
train_loader = DataLoaderLite(B, T, rank, world_size, "train")
val_loader = DataLoaderLite(B, T, rank, world_size, "val")
model = nn.parallel.DistributedDataParallel(torch.compile(GPT().to(device)), device_ids=[local_rank])
optimizer = torch.optim.AdamW(model.parameters(), 6e-4, fused=True)

for step in range(max_steps):
    if step % 250 == 0 or step == max_steps - 1:
        model.eval()
        val_loader.reset()
        with torch.no_grad():
            val_loss = sum(model(*(t.to(device) for t in val_loader.next_batch())) for _ in range(5)) / 5
        dist.all_reduce(val_loss, op=dist.ReduceOp.AVG)
        print(f"validation loss: {val_loss.item():.4f}")
    model.train()
    optimizer.zero_grad()
    for micro_step in range(grad_accum_steps):
        x, y = train_loader.next_batch()
        x, y = x.to(device), y.to(device)
        model.require_backward_grad_sync = micro_step == grad_accum_steps - 1
        with torch.autocast(device_type="cuda", dtype=torch.bfloat16):
            loss = model(x, y) / grad_accum_steps
        loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
dist.destroy_process_group()
