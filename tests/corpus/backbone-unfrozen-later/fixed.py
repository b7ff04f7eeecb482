from collections import OrderedDict

import torch
import torch.distributed as dist
import torch.nn as nn
from torch.nn.parallel import DistributedDataParallel as DDP

WARMUP_EPOCHS = 2


def set_trainable(module, flag):
    for p in module.parameters():
        p.requires_grad = flag


def run():
    torch.manual_seed(0)
    net = nn.Sequential(OrderedDict(backbone=nn.Conv1d(2, 4, 3), flat=nn.Flatten(), head=nn.Linear(24, 2)))
    set_trainable(net.backbone, False)
    model = DDP(net)
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)
    torch.manual_seed(1 + dist.get_rank())
    for epoch in range(4):
        if epoch == WARMUP_EPOCHS:
            set_trainable(net.backbone, True)
            model = DDP(net)
        for _ in range(6):
            model(torch.randn(5, 2, 8)).logsumexp(1).mean().backward()
            optimizer.step()
            optimizer.zero_grad()


dist.init_process_group("gloo")
run()
dist.destroy_process_group()
