"""Trains the named workloads under DDP in bursts. It reads each burst's length, or 0 for the next workload."""

import json
import os
import resource
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

TEXT = " ".join(f"word{index % 97}'s" for index in range(1500))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x, mask=None):
        normed = self.norms[0](x)
        if mask is not None:
            normed = normed * mask
        x = x + self.attention(normed, normed, normed, need_weights=False)[0]
        return x + self.mlp(self.norms[1](x))


def code_of(word):
    total = 0
    for character in word:
        if character.isalpha():
            total += ord(character)
        elif character.isdigit():
            total *= 3
    return total % 256 if total else 0


def tokenized():
    counts = [0.0] * 256
    for word in TEXT.split():
        if len(word) > 1 and not word.startswith("#"):
            counts[code_of(word)] += 0.001
    return torch.tensor(counts).expand(64, 256)


def metrics():
    for _ in range(200):
        dist.all_reduce(torch.ones(4))
    return torch.ones(64, 256)


def mlp():
    return nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))


WORKLOADS = {
    "mlp": (mlp, lambda: torch.randn(64, 256)),
    "transformer": (lambda: nn.Sequential(*(Block(128) for _ in range(4))), lambda: torch.randn(6, 64, 128)),
    "hot-loops": (mlp, tokenized),
    "many-collectives": (mlp, metrics),
    "gpu": (
        lambda: nn.Sequential(*(Block(256) for _ in range(2))).cuda(),
        lambda: torch.randn(64, 512, 256, device="cuda"),
    ),
    "many-tensors": (lambda: nn.Sequential(*(nn.LayerNorm(16) for _ in range(1500))), lambda: torch.randn(4, 16)),
}


def bursts():
    """Rank 0 reads their lengths. The others wait for it in a collective."""
    while True:
        length = torch.tensor(0 if dist.get_rank() else int(sys.stdin.readline() or 0))
        dist.broadcast(length, 0)
        if not length:
            return
        yield int(length)


def join_on_gpus():
    """NCCL lets two ranks share one GPU if it takes them to be on different hosts."""
    rank = int(os.environ["RANK"])
    if torch.cuda.device_count() == 1:
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET="Socket")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl")


def train(workload):
    build, batch = WORKLOADS[workload]
    model = nn.parallel.DistributedDataParallel(build())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for steps in bursts():
        times = []
        for _ in range(steps):
            start = time.perf_counter()
            optimizer.zero_grad()
            model(batch()).square().mean().backward()
            optimizer.step()
            times.append(time.perf_counter() - start)
        if workload == "gpu":  # the host runs ahead within a burst, as in a real job
            start = time.perf_counter()
            torch.cuda.synchronize()
            times[-1] += time.perf_counter() - start
        if dist.get_rank() == 0:
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(json.dumps({"total": sum(times), "worst": max(times), "memory": memory}), flush=True)


def main(workloads):
    join_on_gpus() if "gpu" in workloads else dist.init_process_group("gloo")
    for workload in workloads:
        train(workload)
    dist.destroy_process_group()
    time.sleep(0.02)


main(sys.argv[1:])
