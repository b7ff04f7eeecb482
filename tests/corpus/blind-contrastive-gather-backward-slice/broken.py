import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


class GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, rows.contiguous())
        return tuple(parts)

    @staticmethod
    def backward(ctx, *grads):
        total = grads[dist.get_rank()].clone()
        dist.all_reduce(total)
        return total


class InfoNCE(nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature

    def forward(self, first, second):
        first, second = F.normalize(first, dim=1), F.normalize(second, dim=1)
        keys = torch.cat(GatherRows.apply(second))
        positives = torch.arange(len(first)) + dist.get_rank() * len(first)
        return F.cross_entropy(first @ keys.T / self.temperature, positives)


class TwoCropEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(2, 8, 3, stride=2), nn.GELU(), nn.Flatten())
        self.projector = nn.Sequential(nn.Linear(72, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, cells):
        crops = cells[..., :8, :8], cells[..., 2:, 2:]
        return [self.projector(self.backbone(crop)) for crop in crops]


def pretrain(args):
    torch.manual_seed(args.seed)
    cells = F.interpolate(torch.randn(128, 2, 3, 3), size=10, mode="bicubic")
    sampler = DistributedSampler(cells, seed=args.seed)
    loader = DataLoader(cells, batch_size=args.batch_size // dist.get_world_size(), sampler=sampler)
    model = nn.parallel.DistributedDataParallel(TwoCropEncoder())
    criterion = InfoNCE(args.temperature)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            loss = criterion(*model(batch))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: {loss.item():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=16, help="over all devices")
    parser.add_argument("--temperature", type=float, default=0.2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    dist.init_process_group("gloo")
    pretrain(parser.parse_args())
    dist.destroy_process_group()
