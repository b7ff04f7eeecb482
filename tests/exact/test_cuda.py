import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import exact_on_gpus, gpu_like
from support.forked_ranks import agreed

from instep.check import fake_cuda


def on_pretend_devices(ranks, install, function, folder):
    def work():
        install()
        rank = int(os.environ["RANK"])
        torch.cuda.set_device(rank)
        torch.distributed.init_process_group("nccl", f"file://{folder}/{ranks}", rank=rank, world_size=ranks)
        return function() or True

    fake_cuda.preload()
    return agreed(ranks, work, join=False)


def test_the_cuda_path_keeps_the_promise_on_pretend_devices(tmp_path):
    alone, three = (on_pretend_devices(ranks, gpu_like.install, exact_on_gpus.results, tmp_path) for ranks in (1, 3))
    assert alone == three


def test_the_helpers_work_on_pretend_devices(tmp_path):
    assert on_pretend_devices(
        3, lambda: fake_cuda.install(fake_cuda.DeviceSettings(3, "cpu")), exact_on_gpus.helpers, tmp_path
    )


def launch(ranks):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={ranks}", "-m", exact_on_gpus.__name__]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=140)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def alone():
    return launch(1)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2, 3, pytest.param(8, marks=pytest.mark.slow)])
def test_any_number_of_gpus_gives_the_same_bits_and_the_host_never_waits(ranks, alone):
    assert launch(ranks) == alone
