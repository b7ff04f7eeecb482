"""The helpers for DDP, on integers, which are the same on every processor."""

import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import instep


class Shuffled:
    def __len__(self):
        return 10

    def __iter__(self):
        return iter(random.sample(range(10), 10))


def draws():
    return [random.randrange(1000), int(np.random.randint(1000)), int(torch.randint(1000, ()))]


dist.init_process_group("gloo")
instep.seed(5, per_rank=True)
own = [draws(), list(instep.distribute(Shuffled(), seed=2)), list(instep.Sampler(range(11), seed=1, pad=False))]

instep.seed(5)
sampler, seen = instep.Sampler(range(24), seed=7), []
loader = DataLoader(range(24), batch_size=3, sampler=sampler, generator=torch.Generator())
if resumed := os.path.exists("helpers.pt"):
    saved = torch.load("helpers.pt", weights_only=True)
    sampler.load_state_dict(saved["sampler"])
    instep.RngState.from_state_dict(saved["generators"]).restore()
dist.barrier()
for epoch in range(sampler.epoch, 3):
    for number, batch in enumerate(loader):
        seen.append([batch.tolist(), draws()])
        if not resumed and (epoch, number) == (1, 1):
            seen.clear()
            state = {"sampler": sampler.state_dict(), "generators": instep.RngState.capture().state_dict()}
            if dist.get_rank() == 0:
                torch.save(state, "helpers.pt")

everything = [None] * dist.get_world_size()
dist.all_gather_object(everything, [own, seen])
print(instep.fingerprint(everything))
print(instep.fingerprint({"a": torch.arange(6).view(2, 3).bfloat16(), "b": [np.arange(3.0), 1.5, "text", None, True]}))
