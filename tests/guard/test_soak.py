"""Healthy jobs on a loaded machine, with ranks stopped at random: 200 jobs, and over a million collectives."""

import random
import subprocess
import sys
import threading
from contextlib import suppress

import psutil
import pytest

MEDLEY = """
import random
common, own = random.Random(sys.argv[1]), random.Random(sys.argv[1] + str(rank))
pair, twin = dist.new_group([0, world - 1]), dist.new_group()
model = DDP(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)))
optimizer = torch.optim.Adam(model.parameters())
def train():
    for _ in range(5):
        x = torch.randn(3 + rank, 4)
        if own.random() < 0.5:
            x = x * 2
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return 5
def flood():
    groups = [twin, None] * 80
    for work in [dist.broadcast(torch.ones(1), 0, group, async_op=True) for group in groups[:: 1 - rank % 2 * 2]]:
        work.wait()
    return len(groups)
def pass_along():
    works = dist.isend(torch.ones(2), (rank + 1) % world), dist.irecv(torch.ones(2), (rank - 1) % world)
    for work in works:
        work.wait()
    return 1
def among_two():
    if rank in (0, world - 1):
        dist.all_reduce(torch.ones(3), group=pair)
    return 1
def gather():
    dist.all_gather_object([None] * world, "x" * own.randrange(20))
    return 2
def from_either_arm():
    if own.random() < 0.5:
        dist.barrier()
    else:
        dist.barrier()
    return 1
issued = 0
while issued < 5000:
    issued += common.choice([train, flood, flood, pass_along, among_two, gather, from_either_arm])()
    if own.random() < 0.01:
        time.sleep(own.random() / 3)
dist.barrier()
if common.random() < 0.5:
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def load():
    with subprocess.Popen(["timeout", "3600", "nice", sys.executable, "-c", "while True: pass"]) as burner:
        yield
        burner.terminate()


def pause_ranks(parent, dice, finished):
    while not finished.wait(dice.random()):
        with suppress(psutil.Error, IndexError):
            rank = dice.choice(parent.children())
            rank.suspend()
            finished.wait(dice.random() / 2)
            rank.resume()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 200))])
def test_none_is_ended_and_nothing_is_reported(jobs, tmp_path, load, seed):
    dice, finished, world = random.Random(seed), threading.Event(), 2 + (seed % 5 == 4)
    pauser = threading.Thread(target=pause_ranks, args=(jobs.server, dice, finished))
    pauser.start()
    try:
        outcome = jobs.run(tmp_path, MEDLEY, str(seed), world=world, hosts=1 if seed % 2 else world)
    finally:
        finished.set()
        pauser.join()
    outcome.assert_clean()
    assert outcome.report.passed == ["hang", "drift"]
