"""The last rank goes its own way, and notes the time. The argument says how: `mismatch`, `cycle` or `drift`."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
other = dist.new_group() if sys.argv[1] == "cycle" else None
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(100_000):
    if step == 1000 and dist.get_rank() == dist.get_world_size() - 1:
        Path("split").write_text(repr(time.time()))
        if sys.argv[1] != "drift":
            break
        model.module.weight.data.mul_(2)
    model(torch.randn(8, 64)).mean().backward()
    optimizer.step()
dist.barrier(other)
