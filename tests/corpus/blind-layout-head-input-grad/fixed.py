"""Sequence-first language model with a tensor-parallel MLP and output layer."""
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

VOCAB, HIDDEN, FFN, SEQ = 48, 24, 64, 10


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous()
        dist.all_reduce(grad)
        return grad


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        total = x.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx, grad):
        return grad


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        pieces = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(pieces, x)
        return torch.cat(pieces, dim=-1)

    @staticmethod
    def backward(ctx, grad):
        return grad.chunk(dist.get_world_size(), dim=-1)[dist.get_rank()].contiguous()


def partition(rows, cols, dim):
    master = torch.randn(rows, cols) * cols**-0.5
    return nn.Parameter(master.chunk(dist.get_world_size(), dim)[dist.get_rank()].contiguous().clone())


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.word = nn.Embedding(VOCAB, HIDDEN)
        self.pre_norm = nn.LayerNorm(HIDDEN)
        self.h_to_4h = partition(FFN, HIDDEN, 0)
        self.back_to_h = partition(HIDDEN, FFN, 1)
        self.final_norm = nn.LayerNorm(HIDDEN)
        self.output = partition(VOCAB, HIDDEN, 0)

    def forward(self, tokens):
        hidden = self.word(tokens).transpose(0, 1).contiguous()  # [s, b, h]
        inner = F.gelu(F.linear(_Enter.apply(self.pre_norm(hidden)), self.h_to_4h))
        hidden = hidden + _Leave.apply(F.linear(inner, self.back_to_h))
        hidden = _Enter.apply(self.final_norm(hidden))
        hidden = hidden.transpose(0, 1).contiguous()  # [b, s, h]
        return _Join.apply(F.linear(hidden, self.output))


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(1234)
    starts = torch.randint(VOCAB, (96, 1))
    text = (starts + torch.randint(1, 4, (96, SEQ + 1)).cumsum(1)) % VOCAB
    loader = DataLoader(TensorDataset(text), batch_size=8, shuffle=True, generator=torch.Generator().manual_seed(5))
    model = LanguageModel()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(3):
        for (batch,) in loader:
            logits = model(batch[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch} | lm loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
