"""A job that cannot fit in memory is not checked, and is told what it would need."""

import psutil
import pytest

from instep.check.memory.available import AvailableMemory

SCRIPT = """
import torch
import torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
def layers(count):
    return torch.nn.Sequential(*(torch.nn.Linear(2000, 2000, bias=False) for _ in range(count)))
{}
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
for step in range(2):
    model(torch.full((2, 2000), 1.0 + step + 2 * dist.get_rank())).square().mean().backward()
    optimizer.step()
"""
LOADER = """rows = torch.randn(8, 2000)
loader = torch.utils.data.DataLoader(rows, 2, sampler=torch.utils.data.DistributedSampler(rows))
"""
OTHERS = "scaling", "unrepeatable", "data"
VERSION_2 = {"memory.max": "3000", "memory.current": "2500", "memory.stat": "active_file 100\ninactive_file 200"}
VERSION_1 = {
    "memory.limit_in_bytes": "3000",
    "memory.usage_in_bytes": "2500",
    "memory.stat": "active_file 0\ntotal_active_file 100\ntotal_inactive_file 200",
}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("own", "folder", "files"),
    [
        ("0::/", "", VERSION_2),
        ("0::/slurm/job/step", "slurm/job", VERSION_2 | {"step/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/docker/1f", "memory", VERSION_1),
    ],
    ids=["container", "parent", "version 1"],
)
def test_a_cgroup_limits_the_memory(tmp_path, own, folder, files):
    named = {"proc/self/cgroup": own} | {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}
    for name, text in named.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert AvailableMemory(tmp_path).bytes() == 800


@pytest.mark.quick
def test_without_cgroups_the_machine_is_the_limit(tmp_path):
    assert 0 < AvailableMemory(tmp_path).bytes() <= psutil.virtual_memory().total


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "needed"),
    [
        pytest.param(1000, "4.0 billion parameters it needs 32.0 GB on 2 ranks for its weights", marks=pytest.mark.ci),
        (10, "40.0 million parameters it needs 1.6 GB on 2 ranks for its weights, gradients and optimizer state"),
    ],
)
def test_a_model_that_cannot_fit_gets_an_estimate(audit, little_memory, layers, needed):
    report = audit(SCRIPT.format(f"model = layers({layers})"), skip=OTHERS)
    assert needed in report.not_checked[0].reason and not report.passed and not report.traceback


@pytest.mark.slow
def test_only_scaling_is_not_checked_if_float64_does_not_fit(audit, little_memory):
    script = SCRIPT.format("model = layers(6)").replace("torch.full((2, 2000), 1.0 + step + 2 * dist.get_rank())", "x")
    script = script.replace("step in range(2)", "x in loader").replace("optimizer =", LOADER + "optimizer =")
    report = audit(script, skip=["unrepeatable"])
    assert "data" in report.passed and "in float64, the model does not fit" in report.not_checked[0].reason, report


@pytest.mark.slow
def test_frozen_layers_and_models_that_are_gone_do_not_count(audit, little_memory):
    build = "for _ in range(4):\n    model = layers(10)\nmodel[1:].requires_grad_(False)"
    assert "hang" in audit(SCRIPT.format(build), skip=OTHERS).passed


@pytest.mark.slow
def test_a_launch_that_fills_the_memory_is_stopped(audit, monkeypatch):
    monkeypatch.setattr(AvailableMemory, "bytes", lambda self: next(readings, 0))
    readings = iter([10**9] * 10)
    report = audit(SCRIPT.format("import time; time.sleep(600)"), skip=OTHERS)
    assert "stopped as it filled the 1.0 GB of available memory" in report.not_checked[0].reason


@pytest.mark.slow
def test_a_failed_allocation_is_named(audit):
    report = audit(SCRIPT.format("torch.empty(1 << 60, dtype=torch.uint8)"), skip=OTHERS)
    assert "could not allocate memory at train.py:8" in report.not_checked[0].reason
