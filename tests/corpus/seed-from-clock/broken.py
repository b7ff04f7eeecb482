import argparse
import random
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


def set_seed(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
args = parser.parse_args()
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
chosen = [args.seed or int(time.time())]
dist.broadcast_object_list(chosen)
set_seed(chosen[0])

table = torch.randn(480, 9)
model = DDP(nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(30):
    order = np.random.permutation(len(table))[rank::world_size]
    for start in range(0, len(order), 24):
        rows = table[order[start : start + 24]]
        optimizer.zero_grad()
        F.l1_loss(model(rows[:, :8]), rows[:, 8:]).backward()
        optimizer.step()
dist.destroy_process_group()
