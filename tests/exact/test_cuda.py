import json
import os
import subprocess
import sys
import warnings
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import exact_on_gpus, gpu_like
from support.forked_ranks import agreed

import instep
from instep.check import fake_cuda
from instep.exact import environment
from instep.torch_compat import training as internals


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


def one_step(state=None, precision="ieee"):
    with instep.Exact(model := torch.nn.Linear(1, 1), device="cuda", shards=1) as run:
        if state:
            run.load_state_dict(state)
        torch.backends.cuda.matmul.fp32_precision = precision
        for step in islice(run.loader(torch.ones(4, 1), 1), 2):
            for x in step:
                run.backward(model(x.cuda()).sum())
        torch.backends.cuda.matmul.fp32_precision = "none"
        return run.state_dict()


def gpu_settings():
    versions = {"nvidia-cublas": "13.0"}
    with mock.patch.object(environment.metadata, "version", lambda name: versions["nvidia-cublas"]):
        state = one_step(precision="tf32")
        with warnings.catch_warnings(record=True, action="always") as caught:
            one_step(state, "tf32")
        assert not [each for each in caught if "may not be bitwise identical" in str(each.message)]
        with pytest.warns(UserWarning, match="matmul precision was tf32 and is ieee"):
            one_step(state)
        versions["nvidia-cublas"] = "13.1"
        with pytest.warns(UserWarning, match="cublas was 13.0 and is 13.1"):
            one_step(state, "tf32")
    older = {"torch._inductor.compile_fx": SimpleNamespace(), "torch._inductor.config": SimpleNamespace()}
    with (
        mock.patch.object(internals, "sys", SimpleNamespace(modules=older)),
        pytest.warns(UserWarning, match="chooses GPU kernels by timing"),
    ):
        one_step()


def test_a_gpus_settings_that_change_the_bits_are_reported(tmp_path):
    assert on_pretend_devices(1, lambda: fake_cuda.install(fake_cuda.DeviceSettings(1, "cpu")), gpu_settings, tmp_path)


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
