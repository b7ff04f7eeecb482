"""The Python of docs/library.md in instep 0.1.0, and a last line that prints what it leaves."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

import instep

dist.init_process_group("gloo")


instep.seed(0)  # the same on all ranks: build the model and split the data
dataset = torch.randn(101, 8)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
instep.seed(0, per_rank=True)  # a stream for each rank: dropout, noise and loader workers


with instep.RngState.capture():  # restored at the end of the block
    torch.manual_seed(1)
    preview = torch.randn(4, 8)

torch.save(instep.RngState.capture().state_dict(), path := f"rng-{dist.get_rank()}.pt")
instep.RngState.from_state_dict(torch.load(path, weights_only=True)).restore()


sampler = instep.Sampler(dataset, seed=0)
loader = DataLoader(dataset, batch_size=4, sampler=sampler)
for epoch in range(sampler.epoch, 2):  # no set_epoch
    for x in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        state = sampler.state_dict()  # the same on all ranks

sampler.load_state_dict(state)  # on any number of ranks: the next loop yields the rest of that epoch


tests = DataLoader(dataset, batch_size=4, sampler=instep.Sampler(dataset, shuffle=False, pad=False))
with torch.no_grad():
    outputs = [model.module(x) for x in tests]
assert instep.agree(sum(map(len, outputs)), "sum") == 101


weighted = WeightedRandomSampler(torch.arange(101.0), num_samples=64)  # knows nothing of ranks
loader = DataLoader(dataset, batch_size=4, sampler=instep.distribute(weighted, seed=0), num_workers=1)
assert sum(map(len, loader)) == 64 // dist.get_world_size()


for x in loader:
    loss = model(x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    if instep.agree(loss > 100, "any"):
        continue
    optimizer.step()


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x, valid):
        features, volume = self.backbone(x), torch.zeros(8)
        if valid.any():
            volume = features[valid].mean(0)
        return self.head(instep.keep(volume, features))


detector = nn.parallel.DistributedDataParallel(Detector())
detector(dataset[:4], torch.arange(4) < dist.get_rank()).sum().backward()  # nothing is valid on rank 0


print(instep.fingerprint(model, optimizer))

print(instep.fingerprint(preview, state, detector))
