"""Self-supervised pretraining that pulls two views together and keeps the embeddings Gaussian."""

import argparse

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as dist_fn
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class GaussianFit(nn.Module):
    """Compares the characteristic function of fixed projections with that of a standard normal."""

    def __init__(self, dim, slices=16, knots=9):
        super().__init__()
        self.register_buffer("directions", nn.functional.normalize(torch.randn(dim, slices), dim=0))
        self.register_buffer("knots", torch.linspace(0, 3, knots))

    def forward(self, z):
        angles = (z @ self.directions).unsqueeze(-1) * self.knots
        moments = torch.stack([angles.cos().sum(0), angles.sin().sum(0)])
        count = len(z) * dist.get_world_size()
        moments = dist_fn.all_reduce(moments)
        real, imaginary = moments / count
        normal = torch.exp(-0.5 * self.knots**2)
        distance = ((real - normal) ** 2 + imaginary**2) * normal
        return count * torch.trapezoid(distance, self.knots).mean()


def main(args):
    dist.init_process_group("gloo")
    torch.manual_seed(args.seed)
    scenes = torch.randn(256, 1, 3, 6, 6)
    pairs = TensorDataset(scenes + 0.3 * torch.randn(256, 2, 3, 6, 6))
    sampler = DistributedSampler(pairs, seed=args.seed)
    loader = DataLoader(pairs, batch_size=args.batch_size // dist.get_world_size(), sampler=sampler)
    encoder = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), nn.Flatten(), nn.Linear(128, 12))
    encoder = nn.parallel.DistributedDataParallel(encoder)
    regulariser = GaussianFit(12)
    optimizer = torch.optim.SGD(encoder.parameters(), lr=args.lr, momentum=0.9)

    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for (views,) in loader:
            z = encoder(views.flatten(0, 1)).unflatten(0, (-1, 2))
            invariance = (z - z.mean(1, keepdim=True)).square().mean()
            loss = (1 - args.weight) * invariance + args.weight * regulariser(z.flatten(0, 1))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss.item():.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=32, help="over all ranks")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=0.02)
    parser.add_argument("--weight", type=float, default=0.05)
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args())
    dist.destroy_process_group()
