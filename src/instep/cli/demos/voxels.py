"""Lifts image features into a volume. Now and then a rank's camera sees none of it."""

import torch
import torch.distributed as dist
from torch import Tensor, nn


class WorldMean(torch.autograd.Function):
    """Like SyncBatchNorm, which needs a GPU, this has a collective in forward and another in backward."""

    @staticmethod
    def forward(ctx: object, x: Tensor) -> Tensor:
        dist.all_reduce(mean := x / dist.get_world_size())
        return mean

    @staticmethod
    def backward(ctx: object, *gradients: Tensor) -> Tensor:
        return WorldMean.forward(ctx, gradients[0])


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Linear(12, 16)
        self.head = nn.Linear(16, 1)

    def forward(self, images: Tensor, valid: Tensor) -> Tensor:
        features = self.backbone(images)
        features = features - WorldMean.apply(features.mean(0))
        volume = torch.zeros_like(features)
        if valid.any():
            volume[valid] = features[valid]
        return self.head(volume)


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(1 + dist.get_rank())
    model = nn.parallel.DistributedDataParallel(Model(), find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(12):
        images = torch.randn(8, 12)
        valid = torch.arange(8) >= 1 + step * dist.get_rank()
        optimizer.zero_grad()
        (model(images, valid) - images[:, :1]).square().mean().backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print("trained for 12 steps")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
