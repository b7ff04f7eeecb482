import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.label, self.mask = nn.Linear(10, 16), nn.Linear(16, 3), nn.Linear(16, 10)

    def forward(self, x):
        hidden = self.trunk(x).relu()
        return {"label": self.label(hidden), "mask": self.mask(hidden)}


def criterion(out, y, has_mask):
    scale = 2.0 if y.float().mean() > 1 else 1.0
    terms = {
        "label": scale * F.cross_entropy(out["label"], y),
        "mask": out["mask"][has_mask].pow(2).sum() / has_mask.sum().clamp(min=1),
    }
    return sum(terms.values())


model = nn.parallel.DistributedDataParallel(Detector())
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
data = torch.Generator().manual_seed(rank)
for step in range(12):
    x, y = torch.randn(8, 10, generator=data), torch.randint(3, (8,), generator=data)
    has_mask = torch.arange(8) < (step + 3 * rank + 1) % 9 + (1 - rank)
    optimizer.zero_grad()
    criterion(model(x), y, has_mask).backward()
    optimizer.step()
dist.destroy_process_group()
