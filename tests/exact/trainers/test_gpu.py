"""`make_exact` on real GPUs."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch


def launch(ranks, framework):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={ranks}", "-m", "support.trainers_on_gpus", framework]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    return next(line for line in done.stdout.splitlines() if line.startswith("[["))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("framework", "needs"), [("transformers", ["trl", "peft"]), ("lightning", ["lightning", "pytorch_lightning"])]
)
def test_any_number_of_gpus_gives_the_same_bits(framework, needs):
    """With one GPU, this is two runs of one rank."""
    if not all(map(find_spec, needs)):
        pytest.skip(f"needs {' and '.join(needs)}")
    assert launch(min(torch.cuda.device_count(), 3), framework) == launch(1, framework)
