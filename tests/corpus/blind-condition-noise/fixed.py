"""Flow matching on cached image latents."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Conditioner:
    """Turns clean latents into the inputs and targets of the denoiser."""

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, clean):
        noise = torch.randn(clean.shape, generator=self.generator)
        t = torch.rand(len(clean), 1, generator=self.generator)
        return torch.cat([torch.lerp(clean, noise, t), t], dim=1), noise - clean


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--output", type=Path, default=Path("outputs"))
    parser.add_argument("--load-from", type=Path)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seed", type=int, default=9)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(args.seed)
    latents = TensorDataset(torch.randn(128, 3) @ torch.randn(3, 12))
    loader = DataLoader(latents, batch_size=8, sampler=DistributedSampler(latents, seed=args.seed))
    denoiser = nn.Sequential(nn.Linear(13, 48), nn.SiLU(), nn.Dropout(0.1), nn.Linear(48, 12))
    model = nn.parallel.DistributedDataParallel(denoiser)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    conditioner = Conditioner(args.seed + 1000 + rank)
    torch.manual_seed(args.seed + 1 + rank)

    first = 0
    if args.load_from:
        state = torch.load(args.load_from)
        denoiser.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["epochs"]
        if rank < len(state["ranks"]):
            torch.set_rng_state(state["ranks"][rank]["torch"])
            conditioner.generator.set_state(state["ranks"][rank]["conditioner"])

    for epoch in range(first, args.epochs):
        loader.sampler.set_epoch(epoch)
        for (clean,) in loader:
            inputs, velocity = conditioner(clean)
            loss = nn.functional.mse_loss(model(inputs), velocity)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        own = {"torch": torch.get_rng_state(), "conditioner": conditioner.generator.get_state()}
        ranks = [None] * world
        dist.all_gather_object(ranks, own)
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.6f}")
            state = {"model": denoiser.state_dict(), "optimizer": optimizer.state_dict()}
            state.update(epochs=epoch + 1, ranks=ranks)
            args.output.mkdir(exist_ok=True)
            partial = args.output / "partial.tmp"
            torch.save(state, partial)
            partial.replace(args.output / f"epoch-{epoch + 1:04d}.pt")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
