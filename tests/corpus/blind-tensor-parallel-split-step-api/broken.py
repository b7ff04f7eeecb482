"""A tensor-parallel policy worker, driven by begin / microbatch / finish calls."""
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH, HEADS, HEAD_DIM = 40, 32, 4, 8


class EnterRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous().clone()
        dist.all_reduce(grad)
        return grad


class LeaveRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


def sharded(rows, columns, dim):
    whole = torch.randn(rows, columns) / columns**0.5
    return nn.Parameter(whole.chunk(dist.get_world_size(), dim)[dist.get_rank()].clone())


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.wq, self.wk, self.wv = (sharded(HEADS * HEAD_DIM, WIDTH, 0) for _ in range(3))
        self.wo = sharded(WIDTH, HEADS * HEAD_DIM, 1)
        self.q_norm, self.k_norm = nn.RMSNorm(HEAD_DIM, eps=1e-6), nn.RMSNorm(HEAD_DIM, eps=1e-6)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        inner = EnterRegion.apply(x)
        q, k, v = (F.linear(inner, w).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        mixed = F.scaled_dot_product_attention(self.q_norm(q), self.k_norm(k), v, is_causal=True)
        return self.head(x + LeaveRegion.apply(F.linear(mixed.transpose(1, 2).flatten(2), self.wo)))


class PolicyWorker:
    def __init__(self):
        self.model = Decoder()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3)

    def begin_step(self):
        self.optimizer.zero_grad()
        self.tokens, self.loss = 0, 0.0

    def microbatch(self, tokens):
        logits = self.model(tokens[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="sum")
        loss.backward()
        self.tokens += tokens[:, 1:].numel()
        self.loss += loss.item()

    def finish_step(self):
        for parameter in self.model.parameters():
            parameter.grad.div_(self.tokens)
        self.optimizer.step()
        return self.loss / self.tokens


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(9)
    corpus = torch.randint(0, VOCAB, (96, 13))
    worker = PolicyWorker()
    for step, batch in enumerate(torch.utils.data.DataLoader(corpus, batch_size=8)):
        worker.begin_step()
        for part in batch.chunk(2):
            worker.microbatch(part)
        loss = worker.finish_step()
        if dist.get_rank() == 0 and step % 4 == 3:
            print(f"step {step} loss {loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
