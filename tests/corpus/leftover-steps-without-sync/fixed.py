import contextlib

import torch
import torch.distributed as dist

ACCUMULATE, BATCHES = 4, 10

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Bilinear(3, 3, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
torch.manual_seed(10 + dist.get_rank())

for epoch in range(3):
    for i in range(1, BATCHES + 1):
        syncing = i % ACCUMULATE == 0 or i == BATCHES
        with contextlib.nullcontext() if syncing else model.no_sync():
            loss = model(torch.randn(6, 3), torch.randn(6, 3)).abs().mean() / ACCUMULATE
            loss.backward()
        if i % ACCUMULATE == 0 or i == BATCHES:
            optimizer.step()
            optimizer.zero_grad()
dist.destroy_process_group()
