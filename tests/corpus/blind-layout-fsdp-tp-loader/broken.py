"""FSDP2 across, tensor parallel within."""
import os

import torch
from torch import nn
from torch.distributed import destroy_process_group, get_rank, init_process_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, Dataset
from torch.utils.data.distributed import DistributedSampler

GLOBAL_BATCH = 32
EPOCHS = 2


class Sensors(Dataset):
    def __init__(self, size):
        g = torch.Generator().manual_seed(100)
        self.readings = torch.randn(size, 16, generator=g)
        self.future = torch.sin(self.readings @ torch.randn(16, 16, generator=g) / 4)

    def __len__(self):
        return len(self.readings)

    def __getitem__(self, i):
        return {"now": self.readings[i], "next": self.future[i]}


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand = nn.Linear(16, 48, bias=False)
        self.contract = nn.Linear(48, 16, bias=False)

    def forward(self, x):
        return x + self.contract(nn.functional.gelu(self.expand(x)))


def main():
    init_process_group("gloo")
    world_size = int(os.environ["WORLD_SIZE"])
    tp_size = min(2, world_size)
    dp_size = world_size // tp_size
    mesh = init_device_mesh("cpu", (dp_size, tp_size), mesh_dim_names=("dp", "tp"))

    torch.manual_seed(0)
    model = nn.Sequential(Mixer(), Mixer())
    for block in model:
        if tp_size > 1:
            parallelize_module(block, mesh["tp"], {"expand": ColwiseParallel(), "contract": RowwiseParallel()})
        fully_shard(block, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    dataset = Sensors(384)
    sampler = DistributedSampler(dataset, shuffle=True, seed=1)
    loader = DataLoader(dataset, batch_size=GLOBAL_BATCH // dp_size, sampler=sampler)

    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(batch["now"]), batch["next"])
            loss.backward()
            optimizer.step()
        if get_rank() == 0:
            print(f"epoch {epoch} done, last loss {loss.item():.4f}")
    destroy_process_group()


if __name__ == "__main__":
    main()
