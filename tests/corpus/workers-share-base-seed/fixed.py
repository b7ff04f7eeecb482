import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Tiles(Dataset):
    def __init__(self, count):
        self.tiles = torch.rand(count, 1, 10, 10)

    def __len__(self):
        return len(self.tiles)

    def __getitem__(self, index):
        tile = self.tiles[index]
        top, left = random.randint(0, 2), random.randint(0, 2)
        crop = tile[:, top : top + 8, left : left + 8]
        if torch.rand(()) < 0.5:
            crop = crop.flip(-1)
        return crop, int(tile.mean() > 0.5)


def main():
    dist.init_process_group("nccl")
    device = torch.device("cuda", dist.get_rank())
    torch.cuda.set_device(device)
    torch.manual_seed(6)
    tiles = Tiles(3000)
    model = DDP(nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(108, 2)).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    torch.manual_seed(600 + dist.get_rank())
    sampler = DistributedSampler(tiles)
    loader = DataLoader(tiles, 16, sampler=sampler, num_workers=8, persistent_workers=True, drop_last=True)
    for epoch in range(90):
        sampler.set_epoch(epoch)
        for crops, labels in loader:
            loss = F.cross_entropy(model(crops.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
