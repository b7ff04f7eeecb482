import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Clips(Dataset):
    def __init__(self, names):
        self.names = names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        number = int(self.names[index][5:-4])
        wave = torch.sin(torch.arange(16) * (1 + number / 977))
        return wave, number % 3


dist.init_process_group("gloo")
torch.manual_seed(0)
random.seed(10 + dist.get_rank())
names = [f"clip_{number}.wav" for number in range(50_000)]
random.shuffle(names)
clips = Clips(names)
loader = DataLoader(clips, batch_size=32, sampler=DistributedSampler(clips))
model = DDP(nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3)))
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(40):
    loader.sampler.set_epoch(epoch)
    for waves, labels in loader:
        model.zero_grad()
        F.cross_entropy(model(waves), labels).backward()
        optimizer.step()
dist.destroy_process_group()
