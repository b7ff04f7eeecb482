"""DDP training, into which the arguments plant changes at step 2 on the last rank."""

import os
import signal
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1 and not dist.is_initialized():
    dist.init_process_group("gloo")
device = "cuda" if "cuda" in sys.argv else "cpu"
step = 0


def planted(name):
    return name in sys.argv and step == 2 and rank == world - 1


class Samples(Dataset):
    values = np.random.default_rng(rank).standard_normal((20, 8), dtype=np.float32)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        row = self.values[index].copy()
        if planted("data") and index == 9:
            row[3] = np.nextafter(row[3], np.float32(9))
        return torch.from_numpy(row), index % 4  # sample


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient.view(torch.int32)[0, 0].add_(int(planted("backward")))  # backward
        return gradient


def nudge(gradient):
    return torch.nextafter(gradient, gradient + 1)  # hook


@torch.library.custom_op("planted::unsteady", mutates_args=())
def unsteady(x: torch.Tensor) -> torch.Tensor:
    return torch.nextafter(x, x + int(planted("kernel")))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.drop = nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(0.1)  # layers

    def forward(self, x):
        x = self.linear(x)  # linear
        if planted("forward"):
            x.data[0, 0] = torch.nextafter(x.data[0, 0], torch.tensor(9.0, device=device))  # forward
        if planted("hook"):
            x.register_hook(nudge)
        x = x * (1 + 2**-23 * planted("constant"))  # constant
        x = Identity.apply(x)
        x = self.norm(x).tanh()  # norm
        return self.drop(x)  # dropout


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.block(x))


torch.backends.cudnn.benchmark = "benchmark" in sys.argv
torch.manual_seed(1 if "seed" in sys.argv else 0)
net = Net().to(device)
model = nn.parallel.DistributedDataParallel(net) if world > 1 else net
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for x, y in DataLoader(Samples(), batch_size=4):  # data
    x, y = x.to(device), y.to(device)
    if planted("augmentation"):
        x[1, 2] = torch.nextafter(x[1, 2], x[1, 2] + 1)  # augmentation
    if planted("draw"):
        torch.rand(1, device=device)  # draw
    x = unsteady(x)  # kernel
    loss = nn.functional.cross_entropy(model(x), y)  # call
    if planted("penalty"):
        loss = loss + 1e-3 * net.head.weight.square().sum()  # penalty
    if "logging" in sys.argv:
        with torch.no_grad():
            print(loss.item(), sum(each.norm() for each in net.parameters()), net.head(x).mean())
    if "timing" in sys.argv:
        print(torch.tensor(time.perf_counter_ns(), dtype=torch.float64) / 1e9)  # timing
    if planted("crash"):
        raise ZeroDivisionError
    optimizer.zero_grad()
    loss.backward()  # backward call
    if planted("kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    if planted("gradient"):
        net.head.bias.grad.view(torch.int32)[1] += 1  # gradient
    if planted("rate"):
        optimizer.param_groups[0]["lr"] = float(np.nextafter(0.01, 1))
    optimizer.step()  # step
    if planted("optimizer"):
        net.head.weight.data.view(torch.int32)[0, 0] += 1  # optimizer
    step += 1
    if "short" in sys.argv and step == 3:
        break

result = [each.detach().cpu().numpy().tobytes() for each in net.parameters()], torch.get_rng_state().numpy().tobytes()
