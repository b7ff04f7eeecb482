import subprocess
import sys

import pytest
import torch
from support import cuda_usage
from support.forked_ranks import on_ranks

from instep.check import fake_cuda

fake_cuda.preload()


@pytest.mark.parametrize("habit", cuda_usage.ALONE + cuda_usage.TOGETHER, ids=lambda habit: habit.__name__)
def test_a_habit_holds_on_the_pretend_device(habit, tmp_path):
    def play():
        fake_cuda.install(fake_cuda.DeviceSettings(2, "cpu"))
        if together:
            cuda_usage.join(f"file://{tmp_path}/store")
        habit()
        if together:
            torch.distributed.barrier()
        return True

    together = habit in cuda_usage.TOGETHER
    assert all(on_ranks(1 + together, play, join=False))


@pytest.mark.parametrize(
    "stage",
    [
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("real", marks=pytest.mark.gpu),
    ],
)
def test_all_habits_hold_under_torchrun(stage):
    """In fresh processes, since a fork cannot use CUDA. "real" tests the habits themselves, against stock torch."""
    if stage == "real" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = subprocess.run([*launcher, cuda_usage.__file__, stage], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and done.stdout.count("all habits hold") == 2, done.stderr
