"""One host of two, with four ranks. Rank 0 prints the bytes on the wire for a step of Exact, and for one all_reduce.

usage: exact_host.py HOST STORE
"""

import json
import multiprocessing
import sys
from datetime import timedelta

import psutil
import torch
import torch._dynamo  # once, and not in every rank
import torch.distributed as dist

import instep

RANKS_A_HOST, RANKS, ELEMENTS = 4, 8, 4 << 20


def on_the_wire(action):
    def count():
        dist.barrier()
        wire = psutil.net_io_counters(pernic=True)["wire"]
        dist.barrier()
        return wire.bytes_sent + wire.bytes_recv

    action()
    before = count()
    action()
    return count() - before


def main(rank, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), RANKS, rank)
    weight = torch.nn.Parameter(torch.zeros(ELEMENTS))
    run = instep.Exact([weight], shards=RANKS)
    steps = iter(run.loader(range(1000), RANKS))

    def step():
        weight.grad = None
        for _ in next(steps):
            run.backward(weight.sum())

    found = {"exact": on_the_wire(step), "ring": on_the_wire(lambda: dist.all_reduce(torch.zeros(ELEMENTS)))}
    assert torch.equal(weight.grad, torch.ones(ELEMENTS))
    if rank == 0:
        print(json.dumps(found), flush=True)


if __name__ == "__main__":
    first, fork = RANKS_A_HOST * int(sys.argv[1]), multiprocessing.get_context("fork")
    ranks = [fork.Process(target=main, args=(first + each, sys.argv[2])) for each in range(RANKS_A_HOST)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    sys.exit(any(each.exitcode for each in ranks))
