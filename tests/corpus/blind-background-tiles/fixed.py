"""A one-stage detector for ships in satellite tiles, many of which show only water."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

GRID = 4


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 12, 4, stride=4), nn.GroupNorm(3, 12), nn.SiLU())
        self.score = nn.Conv2d(12, 1, 1)
        self.box = nn.Conv2d(12, 4, 1)

    def forward(self, images):
        features = self.stem(images)
        return {"scores": self.score(features).flatten(1), "boxes": self.box(features).flatten(2).mT}


class DetectionLoss:
    def __init__(self, score_gain=0.5, box_gain=2.0):
        self.gains = torch.tensor([score_gain, box_gain])

    def __call__(self, predicted, occupied, boxes):
        positives = occupied.sum()
        dist.all_reduce(positives)
        normaliser = positives.clamp(min=1) / dist.get_world_size()
        scores = predicted["scores"]
        parts = scores.new_zeros(2)
        parts[0] = F.binary_cross_entropy_with_logits(scores, occupied.to(scores.dtype))
        if occupied.sum():
            parts[1] = F.l1_loss(predicted["boxes"][occupied], boxes[occupied], reduction="sum") / normaliser
        else:
            parts[1] = (predicted["boxes"] * 0).sum()
        return (parts * self.gains).sum()


def survey(count):
    occupied = (torch.rand(count, GRID * GRID) < 0.15) & (torch.rand(count, 1) < 0.4)
    hulls = occupied.view(count, 1, GRID, GRID).repeat_interleave(4, 2).repeat_interleave(4, 3)
    return TensorDataset(hulls + 0.2 * torch.randn(hulls.shape), occupied, torch.rand(count, GRID * GRID, 4))


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(4)
    tiles = survey(128)
    sampler = DistributedSampler(tiles)
    loader = DataLoader(tiles, batch_size=4, sampler=sampler)
    model = nn.parallel.DistributedDataParallel(Detector())
    criterion = DetectionLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, nesterov=True)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for images, occupied, boxes in loader:
            loss = criterion(model(images), occupied, boxes)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
