import json
import os
import subprocess
import sys

import exact_on_gpus
import pytest
import torch
from forked_ranks import agreed

from instep import rehearsal


def test_the_cuda_path_keeps_the_promise_on_pretend_devices(tmp_path):
    def work(ranks):
        rehearsal.install(rehearsal.Stage(3, "cpu"))
        rank = int(os.environ["RANK"])
        torch.cuda.set_device(rank)
        torch.distributed.init_process_group("nccl", f"file://{tmp_path}/{ranks}", rank=rank, world_size=ranks)
        exact_on_gpus.helpers()
        return exact_on_gpus.results()

    rehearsal.preload()
    assert agreed(1, work, 1, join=False) == agreed(3, work, 3, join=False)


def launch(ranks):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={ranks}", exact_on_gpus.__file__]
    done = subprocess.run(command, capture_output=True, text=True, timeout=140)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_any_number_of_gpus_gives_the_same_bits_and_the_host_never_waits(ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} CUDA devices")
    assert launch(ranks) == launch(1)
