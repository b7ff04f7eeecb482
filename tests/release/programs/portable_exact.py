"""Exact, with bits that hold on every processor: products are exact, and only the order of additions rounds."""

import os
import random

import numpy as np
import torch

import instep

instep.seed(0)
rows = torch.randint(1, 1000, (48, 8)) / 7
model = torch.nn.ParameterList([torch.ones(8)])
run = instep.Exact(model, seed=3, shards=8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
loader = run.loader(rows, batch_size=16, shuffle=True)
parts = {"model": model, "optimizer": optimizer, "run": run}
if os.path.exists("exact.pt"):
    for name, state in torch.load("exact.pt", weights_only=True).items():
        parts[name].load_state_dict(state)
    assert run.step == 4

for _ in range(loader.epoch, 3):
    for step in loader:
        for x in step:
            scale = 2.0 ** (random.randrange(4) + np.random.randint(4))
            run.backward((model[0] * x * torch.randint(2, x.shape) * scale).sum())
        optimizer.step()
        optimizer.zero_grad()
        if run.step == 4 and run.rank == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, "exact.pt")

draws = run.map(lambda x: x + torch.randint(100, x.shape), rows, batch_size=16)
print(instep.fingerprint(model), instep.fingerprint(draws))
