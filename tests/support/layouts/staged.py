"""Two virtual stages on each rank, which number their layers from zero, each tensor-parallel over `--tp` ranks."""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

WIDTH, DEPTH = 8, 4
parser = argparse.ArgumentParser()
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--schedule", default="ScheduleInterleaved1F1B")
parser.add_argument("--fault", default="")
args = parser.parse_args()
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size() // args.tp, args.tp), mesh_dim_names=("pp", "tp"))
ranks, rank = mesh["pp"].size(), mesh["pp"].get_local_rank()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        if args.tp > 1:
            parallelize_module(self, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randn(32, WIDTH), torch.randn(32, WIDTH)), batch_size=8)
torch.manual_seed(1 + rank)
parts = [nn.Sequential(*(Layer() for _ in range(DEPTH if ranks == 1 else 1))) for _ in range(1 if ranks == 1 else 2)]
trained = parts[:1] if args.fault == "optimizer" else parts
optimizers = [torch.optim.SGD(part.parameters(), lr=0.1, foreach=False) for part in trained]  # optimizer
if ranks > 1:
    cpu, group = torch.device("cpu"), mesh["pp"].get_group()
    stages = [
        pipelining.PipelineStage(part, rank + at * ranks, DEPTH, cpu, group=group) for at, part in enumerate(parts)
    ]
    schedule = getattr(pipelining, args.schedule)(stages, 4, loss_fn=F.mse_loss, scale_grads=args.fault != "scale")

for x, y in loader:
    if ranks == 1:
        F.mse_loss(parts[0](x), y).backward()
    else:
        schedule.step(*[x][: rank == 0], target=y if rank == ranks - 1 else None)  # scale
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
