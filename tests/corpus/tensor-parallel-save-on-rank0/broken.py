import io

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
mlp = torch.nn.Sequential(torch.nn.Linear(8, 24), torch.nn.GELU(), torch.nn.Linear(24, 8))
parallelize_module(mlp, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
optimizer = torch.optim.AdamW(mlp.parameters(), foreach=False)


def snapshot():
    return {name: value.full_tensor() for name, value in mlp.state_dict().items()}


for step in range(1, 9):
    mlp(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    step % 4 == 0 and mesh.get_rank() == 0 and torch.save(snapshot(), io.BytesIO())
dist.destroy_process_group()
