"""Long-context training: every process holds one slice of each sequence."""
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

IGNORE = -100
VOCAB, DIM, HEADS, LENGTH = 32, 32, 4, 16


class SwapAxes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: Tensor, split: int, join: int) -> Tensor:
        ctx.axes = split, join
        outgoing = torch.stack(x.chunk(dist.get_world_size(), split)).contiguous()
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing)
        return torch.cat(incoming.unbind(0), join)

    @staticmethod
    def backward(ctx, grad: Tensor):
        split, join = ctx.axes
        return SwapAxes.apply(grad, join, split), None, None


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, DIM)
        self.positions = nn.Embedding(LENGTH, DIM)
        self.norm = nn.RMSNorm(DIM, eps=1e-6)
        self.qkv = nn.Linear(DIM, 3 * DIM, bias=False)
        self.out = nn.Linear(DIM, DIM, bias=False)
        self.head = nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        h = self.tokens(input_ids) + self.positions(position_ids)
        q, k, v = (SwapAxes.apply(t.unflatten(-1, (HEADS, -1)), 2, 1).transpose(1, 2) for t in self.qkv(self.norm(h)).chunk(3, -1))
        context = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
        return self.head(h + self.out(SwapAxes.apply(context, 1, 2).flatten(2)))


def my_slice(t: Tensor) -> Tensor:
    return t.chunk(dist.get_world_size(), dim=-1)[dist.get_rank()]


def next_tokens(ids: Tensor) -> Tensor:
    return F.pad(ids[:, 1:], (0, 1), value=IGNORE)


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    documents = (torch.randint(VOCAB, (80, 1)) + torch.randint(1, 3, (80, LENGTH)).cumsum(1)) % VOCAB
    loader = DataLoader(documents, batch_size=8, shuffle=True, generator=torch.Generator().manual_seed(1))
    model = Decoder()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    position_ids = my_slice(torch.arange(LENGTH))

    for epoch in range(3):
        for batch in loader:
            input_ids = my_slice(batch)
            labels = next_tokens(input_ids)
            n_targets = (labels != IGNORE).sum()
            dist.all_reduce(n_targets)
            logits = model(input_ids, position_ids)
            loss = F.cross_entropy(logits.transpose(1, 2), labels, ignore_index=IGNORE, reduction="sum") / n_targets
            loss.backward()
            for p in model.parameters():
                dist.all_reduce(p.grad)
            optimizer.step()
            optimizer.zero_grad()
        shown = loss.detach().clone()
        dist.all_reduce(shown)
        if dist.get_rank() == 0:
            print({"epoch": epoch, "loss": round(shown.item(), 4)})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
