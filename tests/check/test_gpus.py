"""`check` on a machine with GPUs. The tests that are not marked `gpu` try its decisions without one."""

import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.forked_ranks import on_ranks
from torch.nn.attention import SDPBackend, sdpa_kernel

import instep
from instep.check import driver, fake_cuda
from instep.check.answer import Answer
from instep.check.fake_cuda import determinism
from instep.check.job import CheckJob
from instep.check.launch import gpus
from instep.check.launch.session import Session
from instep.check.unrepeatable import on_gpus
from instep.report import Finding

IDLE = "{0}, GPU-{0}a, 3, 81559, Default, Disabled"
SEEDED = """
import os, torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
torch.backends.cudnn.benchmark = True
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(nn.Conv2d(3, 64, 3).cuda(), device_ids=[rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    with torch.autocast("cuda", torch.bfloat16), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        x = model(torch.randn(8, 3, 34, 34).cuda())
        assert x.dtype == torch.bfloat16 or not EXPECTS_AUTOCAST
        x = AFTER(x).flatten(2).transpose(1, 2)[:, None]
        loss = F.scaled_dot_product_attention(x, x, x).float().square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def table(*changes):
    return "\n".join(IDLE.format(index).replace(*change) for index, change in enumerate(changes))


SAME = "", ""


@pytest.mark.parametrize(
    ("listed", "visible", "why_not"),
    [
        (table(SAME, SAME), None, None),
        (table(SAME), None, "fewer GPUs than ranks"),
        (table(SAME, SAME), "1", "fewer GPUs than ranks"),
        (table(SAME, SAME), "", ""),
        (table(SAME, (" 3,", " 60000,")), None, "GPU 1 is in use"),
        (table((" 3,", " 60000,"), SAME, SAME), "2,GPU-1", None),
        (table(SAME, ("Default", "Exclusive_Process")), None, "compute mode"),
        (table(("Disabled", "Enabled"), SAME), None, "MIG"),
        (table(SAME, SAME), "MIG-1,MIG-2", "MIG"),
        (table(("81559", "[N/A]"), SAME), None, "does not tell"),
        ("No devices were found", None, ""),
    ],
)
def test_auto_takes_only_whole_idle_gpus(listed, visible, why_not):
    choice = gpus.judge(listed, 2, visible)
    assert choice.takes_gpus == (why_not is None) and (why_not in choice.why_not if why_not else not choice.why_not)


@pytest.mark.parametrize(
    ("device", "error", "leaves"),
    [
        ("auto", "torch.OutOfMemoryError: CUDA out of memory.", True),
        ("cuda", "torch.OutOfMemoryError: CUDA out of memory.", False),
        ("auto", "RuntimeError: Expected all tensors to be on the same device", False),
    ],
)
def test_auto_leaves_gpus_that_fail_but_not_a_script_that_does(device, error, leaves):
    session = Session(CheckJob(program="train.py", device=device), [])
    assert session.leave_gpus_after(SimpleNamespace(ending="crashed", crash=SimpleNamespace(traceback=error))) == leaves
    assert session.device == ("cpu" if leaves else device)


@pytest.mark.slow
@pytest.mark.parametrize("used", [" 3,", " 60000,"])
def test_the_report_says_why_gpus_were_not_used(audit, tmp_path, monkeypatch, used):
    (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{table(SAME, (' 3,', used))}'")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    report = audit((Path(__file__).parents[1] / "corpus" / "missing-set-epoch" / "fixed.py").read_text(), skip=[])
    assert report.ok and any("GPU 1 is in use" in each for each in report.remarks) == (used != " 3,")


def test_kernels_stay_deterministic_whatever_the_script_sets():
    def state():
        backends = torch.backends.cuda
        fused = backends.flash_sdp_enabled() or backends.mem_efficient_sdp_enabled() or backends.cudnn_sdp_enabled()
        assert backends.math_sdp_enabled() and not fused and not torch._C._get_cudnn_benchmark()
        assert torch.are_deterministic_algorithms_enabled() and not torch.utils.deterministic.fill_uninitialized_memory
        return determinism.is_asked_for()

    def work():
        determinism.DeterministicKernels().install()
        torch.backends.cudnn.benchmark = True
        assert torch.backends.cudnn.benchmark and os.environ["CUBLAS_WORKSPACE_CONFIG"]
        asked = [state()]
        for mode in True, False:
            torch.use_deterministic_algorithms(mode)
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION), torch.backends.cudnn.flags(enabled=True, benchmark=True):
                asked.append(state())
        return asked

    assert on_ranks(1, work, join=False)[0] == [False, True, False]


@pytest.mark.parametrize(("autocast", "dtype"), [(None, torch.bfloat16), (False, torch.float32)])
def test_autocast_stays_on_with_real_gpus_outside_float64(monkeypatch, autocast, dtype):
    def work():
        fake_cuda.install(fake_cuda.DeviceSettings(2, "cuda", autocast))
        with torch.autocast("cpu"):
            return torch.nn.Linear(2, 2)(torch.ones(2)).dtype

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert on_ranks(1, work, join=False)[0] == dtype


@pytest.mark.parametrize(
    ("on_gpu", "on_cpu", "slugs", "is_answered"),
    [
        ("source-unknown", [], [], True),
        ("set-order", [], [], True),
        ("source-unknown", ["unseeded-stream"], ["unseeded-stream"], True),
        ("source-unknown", None, [], False),
        ("unseeded-stream", None, ["unseeded-stream"], True),
    ],
)
def test_a_difference_on_gpus_is_judged_on_the_cpu(on_gpu, on_cpu, slugs, is_answered):
    def answer(*slugs):
        return Answer(findings=[Finding(kind="unrepeatable", slug=slug, message="") for slug in slugs])

    launch = mock.Mock(return_value=SimpleNamespace(problem="it crashed" if on_cpu is None else None))
    session = SimpleNamespace(first=SimpleNamespace(used_gpus=True), device="auto", launch=launch)
    result = on_gpus.judged_on_the_cpu(session, answer(on_gpu), lambda each: answer(*on_cpu * (each.device == "cpu")))
    assert ([each.slug for each in result.findings], not result.gaps, session.device) == (slugs, is_answered, "auto")


@pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("after", ["lambda x: x", "lambda x: F.adaptive_avg_pool2d(x, 13)"], ids=["plain", "atomics"])
def test_a_seeded_script_is_no_error(tmp_path, monkeypatch, after, device):
    """The second has an operation with no deterministic kernel, so it may be compared on the CPU, without autocast."""
    monkeypatch.chdir(tmp_path)
    expects_autocast = device == "cuda" and "pool" not in after
    Path("train.py").write_text(
        SEEDED.replace("AFTER", f"({after})").replace("EXPECTS_AUTOCAST", str(expects_autocast))
    )
    report = instep.check(
        ["torchrun", "--nproc-per-node=8", "train.py"], device=device, skip={*driver.QUESTIONS} - {"unrepeatable"}
    )
    assert report.ok and "unrepeatable" in report.passed, report
    assert any("scaled_dot_product_attention" in each.message for each in report.findings)
    assert any("deterministic kernels" in each for each in report.remarks) == (device == "cuda")
