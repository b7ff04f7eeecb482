from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass
class Meter:
    total: float = 0
    count: int = 0

    def synchronize(self):
        packed = torch.tensor([self.total, self.count], dtype=torch.float64)
        dist.all_reduce(packed)
        return packed[0] / packed[1]


dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
rare = Meter()
for index in range(dist.get_rank(), 12, dist.get_world_size()):
    loss = model(torch.full((2, 4), index / 10)).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if index % 4 == 0:
        rare.total += loss.item()
        rare.count += 1
print(rare.synchronize())
dist.destroy_process_group()
