"""Another style: a main(), loader workers, accumulation, checkpointing, and an optimizer of its own beside Adam."""

import contextlib
import math
import os
import random
import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
now = {"step": 0}


def on(name, step=1):
    return name in sys.argv and now["step"] == step and RANK == 0


def bump(tensor):
    copy = tensor.clone()
    copy.view(-1)[0] = torch.nextafter(copy.view(-1)[0], copy.new_tensor(math.inf))  # bump
    return copy


class Signs(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad.sign(), alpha=0.01)
            if on("own optimizer"):
                parameter.copy_(parameter.nextafter(parameter * 2))  # own optimizer


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Sequential(nn.Conv1d(4, 8, 3, padding=1), nn.BatchNorm1d(8), nn.ReLU(inplace=True))
        self.recurrent = nn.LSTM(6, 8, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.out = nn.Linear(8, 1)

    def forward(self, x):
        h = self.recurrent(self.convolution(x))[0].contiguous()
        if on("helper"):
            h = h + (bump(h.detach()) - h.detach())  # helper
        if on("numpy"):
            h.detach().numpy().view(np.int32)[0, 0, 0] += 1
        h = h * 1.5  # numpy
        delta = torch.zeros_like(h)
        delta[0, 0, 0] = 1e-7 if on("delta") else 0.0  # delta
        h = checkpoint(self.attention, h + delta, use_reentrant=False)
        scores = torch.baddbmm(torch.empty(len(h), 8, 8), h, h.transpose(1, 2), beta=0)
        return self.out(scores).mean((1, 2))


def collate(samples):
    batch = default_collate(samples)
    if "worker" in sys.argv and RANK == 0 and samples[0]["id"] == 8:
        batch["x"] = bump(batch["x"])
    return batch


def adjust(optimizer, args, kwargs):
    if on("step hook"):
        optimizer.param_groups[0]["params"][0].data.view(torch.int32).flatten()[0] ^= 1  # step hook


def main():
    torch.manual_seed(0)
    random.seed(RANK)
    net = Model()
    model = nn.parallel.DistributedDataParallel(net) if WORLD > 1 else net
    optimizer = Signs(net.parameters()) if "signs" in sys.argv else torch.optim.Adam(net.parameters())
    optimizer.register_step_post_hook(adjust)
    net.out.weight.register_hook(lambda g: g * (1 + 2**-23) if on("parameter hook") else g)  # parameter hook
    net.out.register_full_backward_hook(lambda m, given, got: (bump(given[0]),) if on("module hook") else None)
    generator = torch.Generator().manual_seed(RANK)
    data = [{"x": torch.randn(4, 6, generator=generator), "id": i, "path": f"/{os.getpid()}/{i}"} for i in range(24)]
    for index, batch in enumerate(DataLoader(data, 4, num_workers=1, collate_fn=collate)):  # worker
        if on("python"):
            random.random()
        with model.no_sync() if WORLD > 1 and index % 2 == 0 else contextlib.nullcontext():
            F.mse_loss(model(batch["x"]), torch.full([4], random.random())).backward()  # python
        if index % 2:
            nn.utils.clip_grad_norm_(net.parameters(), 0.01 + 1e-9 * on("clip"))  # clip
            if on("moment"):
                optimizer.state[net.out.bias]["exp_avg_sq"].view(torch.int32).add_(2)  # moment
            optimizer.step()
            optimizer.zero_grad()
            now["step"] += 1
    if on("afterwards", 3):
        net.out.bias.data.view(torch.int32).add_(1)  # afterwards
    return [each.numpy().tobytes() for each in net.state_dict().values()]


result = main()
