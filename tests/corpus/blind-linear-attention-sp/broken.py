import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

VOCAB, DIM, SEQ = 24, 16, 16


def own_slice(x):
    return x.chunk(dist.get_world_size(), 1)[dist.get_rank()].contiguous()


def join_slices(x):
    x = x.contiguous()
    pieces = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, x)
    return torch.cat(pieces, 1)


class GatherSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, reduce_grad):
        ctx.reduce_grad = reduce_grad
        return join_slices(x)

    @staticmethod
    def backward(ctx, grad):
        if ctx.reduce_grad:
            grad = grad.contiguous().clone()
            dist.all_reduce(grad)
        return own_slice(grad), None


class ScatterSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return own_slice(x)

    @staticmethod
    def backward(ctx, grad):
        return join_slices(grad)


def gather_sequence(x, reduce_grad=True):
    return GatherSequence.apply(x, reduce_grad)


class LinearAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(DIM, 3 * DIM, bias=False)
        self.out = nn.Linear(DIM, DIM, bias=False)

    def forward(self, x):
        x = gather_sequence(x)
        q, k, v = self.qkv(x).chunk(3, -1)
        state = torch.einsum("btk,btv->btkv", F.normalize(k, dim=-1), v).cumsum(1)
        mixed = torch.einsum("btk,btkv->btv", F.normalize(q, dim=-1), state)
        return ScatterSequence.apply(self.out(mixed))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, DIM)
        self.attention = LinearAttention()
        self.head = nn.Linear(DIM, VOCAB)

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(x + self.attention(x))


dist.init_process_group("gloo")
torch.manual_seed(17)
documents = torch.randint(1, 4, (64, SEQ + 1)).cumsum(1) % VOCAB
loader = DataLoader(documents, batch_size=8, shuffle=True, generator=torch.Generator().manual_seed(17))
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
sequence_parallel_params = [*model.embed.parameters(), *model.head.parameters()]

for epoch in range(2):
    for step, tokens in enumerate(loader):
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        logits = model(own_slice(inputs))
        loss = F.cross_entropy(logits.flatten(0, 1), own_slice(targets).flatten(), reduction="sum") / targets.numel()
        optimizer.zero_grad()
        loss.backward()
        for p in sequence_parallel_params:
            dist.all_reduce(p.grad)
        optimizer.step()
        if dist.get_rank() == 0 and step == 0:
            norms = {name: round(p.grad.norm().item(), 5) for name, p in model.named_parameters()}
            print(f"epoch {epoch} grad norms {norms}")
dist.barrier()
dist.destroy_process_group()
