import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data


class Broadcasted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        return t.clone()

    @staticmethod
    def backward(ctx, g):
        g = g.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(g)
        return g


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        t = t.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(t)
        return t

    @staticmethod
    def backward(ctx, g):
        return g


class ShardedSoftmaxHead(nn.Module):
    """Each process owns a contiguous range of the classes."""

    def __init__(self, dim, num_classes, smoothing):
        super().__init__()
        self.num_classes, self.smoothing = num_classes, smoothing
        self.count = num_classes // dist.get_world_size()
        self.start = dist.get_rank() * self.count
        table = 0.1 * torch.randn(num_classes, dim)
        self.weight = nn.Parameter(table[self.start:self.start + self.count].clone())

    def forward(self, embedding, label):
        logits = Broadcasted.apply(embedding) @ self.weight.t()
        peak = logits.detach().amax(dim=1)
        dist.all_reduce(peak, op=dist.ReduceOp.MAX)
        logits = logits - peak[:, None]
        log_z = Summed.apply(logits.exp().sum(dim=1)).log()
        local = label - self.start
        owned = (local >= 0) & (local < self.count)
        picked = logits.gather(1, local.clamp(0, self.count - 1)[:, None]).squeeze(1)
        nll = log_z - Summed.apply(picked * owned)
        uniform = log_z - logits.mean(dim=1)
        return ((1 - self.smoothing) * nll + self.smoothing * uniform).mean()


def main(opts):
    dist.init_process_group("gloo")
    torch.manual_seed(opts.seed)
    identity = torch.randint(opts.classes, (384,))
    faces = torch.randn(opts.classes, 20)[identity] + 0.5 * torch.randn(384, 20)
    shuffler = torch.Generator().manual_seed(opts.seed + 1)
    batches = data.DataLoader(data.TensorDataset(faces, identity), batch_size=32, shuffle=True, generator=shuffler)

    backbone = nn.Sequential(nn.Linear(20, 48), nn.Tanh(), nn.Linear(48, 16))
    head = ShardedSoftmaxHead(16, opts.classes, opts.smoothing)
    sgd = torch.optim.SGD([{"params": backbone.parameters()}, {"params": head.parameters()}], lr=0.2, momentum=0.9)
    for epoch in range(opts.epochs):
        for face, label in batches:
            loss = head(backbone(face), label)
            sgd.zero_grad()
            loss.backward()
            sgd.step()
        if dist.get_rank() == 0:
            print(f"[{epoch + 1}/{opts.epochs}] loss={loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    cli = argparse.ArgumentParser()
    cli.add_argument("--classes", type=int, default=40)
    cli.add_argument("--smoothing", type=float, default=0.1)
    cli.add_argument("--epochs", type=int, default=3)
    cli.add_argument("--seed", type=int, default=9)
    main(cli.parse_args())
