import torch
import torch.distributed as dist
from torch import nn


class Cascade(nn.Module):
    def __init__(self):
        super().__init__()
        self.coarse, self.refiner = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        out = self.coarse(x)
        if x.abs().max() > 0.5:
            out = out + self.refiner(out)
        return out


dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(torch.compile(Cascade(), backend="aot_eager"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(8):
    quiet = step == 4 and dist.get_rank() == 1
    x = torch.randn(4, 6) * (1 - 0.99 * quiet)
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
