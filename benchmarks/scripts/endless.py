"""Issues many collectives, and prints the memory of rank 0 and of its launcher along the way, in MB."""

import json
import sys

import psutil
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total, me, x, seen = int(sys.argv[1]), psutil.Process(), torch.zeros(1), []
for _ in range(10):
    for _ in range(total // 1000):
        for work in [dist.broadcast(x, 0, async_op=True) for _ in range(100)]:
            work.wait()
    seen.append([each.memory_info().rss / 2**20 for each in (me, me.parent())])
if dist.get_rank() == 0:
    print(json.dumps(seen))
dist.destroy_process_group()
