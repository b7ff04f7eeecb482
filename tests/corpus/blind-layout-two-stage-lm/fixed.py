# character model, split over (at most) two processes with plain send/recv
import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F

vocab_size = 40
n_embd = 24
block_size = 12
batch_size = 8
max_iters = 30

dist.init_process_group(backend="gloo")
rank = dist.get_rank()
n_stages = dist.get_world_size()
assert n_stages <= 2
first, last = rank == 0, rank == n_stages - 1

torch.manual_seed(1337)
corpus = torch.randint(1, 4, (20000,)).cumsum(0) % vocab_size
picker = torch.Generator().manual_seed(42)


def get_batch():
    ix = torch.randint(len(corpus) - block_size - 1, (batch_size,), generator=picker)
    window = torch.stack([corpus[i:i + block_size + 1] for i in ix])
    return window[:, :-1], window[:, 1:]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln = nn.LayerNorm(n_embd)
        self.conv = nn.Conv1d(n_embd, n_embd, 3)
        self.proj = nn.Linear(n_embd, n_embd)

    def forward(self, x):
        mixed = self.conv(F.pad(self.ln(x).transpose(1, 2), (2, 0))).transpose(1, 2)
        return x + self.proj(F.gelu(mixed))


wte = nn.Embedding(vocab_size, n_embd)
nn.init.normal_(wte.weight, std=0.1)
lm_head = nn.Linear(n_embd, vocab_size, bias=False)
lm_head.weight = wte.weight
bottom = nn.Sequential(wte, Block())
top = nn.Sequential(Block(), nn.LayerNorm(n_embd), lm_head)
stage = nn.Sequential(*([bottom] if first else []), *([top] if last else []))
optimizer = torch.optim.AdamW(stage.parameters(), lr=5e-3)

for it in range(max_iters):
    x, y = get_batch()
    optimizer.zero_grad(set_to_none=True)
    if not first:
        x = torch.empty(batch_size, block_size, n_embd)
        dist.recv(x, src=0)
        x.requires_grad_()
    out = stage(x)
    if last:
        loss = F.cross_entropy(out.reshape(-1, vocab_size), y.reshape(-1))
        loss.backward()
        if not first:
            dist.send(x.grad.contiguous(), dst=0)
    else:
        dist.send(out.detach().contiguous(), dst=1)
        upstream = torch.empty(batch_size, block_size, n_embd)
        dist.recv(upstream, src=1)
        out.backward(upstream)
    dist.all_reduce(wte.weight.grad)
    optimizer.step()
    if last and it % 10 == 9:
        print(f"iter {it}: loss {loss.item():.4f}")

dist.destroy_process_group()
