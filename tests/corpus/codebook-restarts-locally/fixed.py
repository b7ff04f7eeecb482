import torch
import torch.distributed as dist
from torch import nn


class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(8, 4)
        self.codes = nn.Parameter(torch.randn(16, 4) * 3)

    def forward(self, x):
        z = self.encode(x)
        distance, self.used = torch.cdist(z, self.codes).min(1)
        self.last = z.detach()
        return distance.mean()

    @torch.no_grad()
    def revive(self):
        dead = torch.bincount(self.used, minlength=16) == 0
        self.codes[dead] = self.last[: int(dead.sum())]
        dist.broadcast(self.codes, 0)


dist.init_process_group("gloo")
torch.manual_seed(0)
quantizer = Quantizer()
wrapped = nn.parallel.DistributedDataParallel(quantizer)
adam = torch.optim.Adam(wrapped.parameters(), 3e-3)
torch.manual_seed(dist.get_rank() + 1)
for it in range(30):
    adam.zero_grad()
    wrapped(torch.randn(32, 8)).backward()
    nn.utils.clip_grad_norm_(wrapped.parameters(), 1.0)
    adam.step()
    if it % 10 == 9:
        quantizer.revive()
dist.destroy_process_group()
