"""The `resume` question on variations of one script."""

from unittest import mock

import pytest
import torch

from instep.check.launch.session import Session

pytestmark = pytest.mark.slow

SCRIPT = """
import os, sys, time, torch
from itertools import islice
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
torch.manual_seed(0)
rows = torch.randn(4096, 8)
model = nn.Linear(8, 8)
optimizer = torch.optim.Adam(model.parameters())
sampler = DistributedSampler(rows, 1, 0)
loader = DataLoader(rows, 8, sampler=sampler)
parts, step, path, last = {{"model": model, "optimizer": optimizer}}, 0, {path!r}, time.time()
{setup}
if {resumes}:
    saved = torch.load(path)
    for name in {loaded}:
        parts[name].load_state_dict(saved[name])
    step = saved["step"]
    {on_load}
for epoch in range(step // len(loader), 50):
    sampler.set_epoch(epoch)
    for x in islice(loader, step % len(loader), None):
        optimizer.zero_grad()
        loss = (model(x) - x).square().mean()
        {backward}
        optimizer.step()
        step += 1
        {after_step}
        if {due}:
            last = time.time()
            torch.save({{name: part.state_dict() for name, part in parts.items()}} | {{"step": step}}, path + ".tmp")
            os.replace(path + ".tmp", path)
    {after_epoch}
"""
USUAL = {
    **dict.fromkeys(["setup", "on_load", "after_step", "after_epoch"], "pass"),
    "path": "last.pt",
    "resumes": "os.path.exists(path)",
    "loaded": "parts",
    "backward": "loss.backward()",
    "due": "step % 1000 == 0",
}
SCHEDULE = "schedule = torch.optim.lr_scheduler.{}"
HEALTHY = {
    "by the clock": {"due": "time.time() - last > 1800"},
    "a memoryless scheduler": {
        "setup": SCHEDULE.format("ExponentialLR(optimizer, 0.9)"),
        "after_step": "schedule.step()",
    },
    "a running total": {"setup": "total = 0.0", "after_step": "total += loss.item()"},
    "a copy for evaluation": {
        "setup": "copy = nn.Linear(8, 8)",
        "after_epoch": "copy.load_state_dict(model.state_dict())",
    },
    "noise without a seed": {"setup": "import random", "backward": "(loss * random.random()).backward()"},
}
FAULTY = {
    "weights-lost": {"loaded": "['optimizer']"},
    "optimizer-lost": {"loaded": "['model']"},
    "schedule-lost": {"setup": SCHEDULE.format("StepLR(optimizer, 9000)"), "after_step": "schedule.step()"},
    "state-lost: a scaler": {
        "setup": "scaler = torch.amp.GradScaler('cpu', init_scale=1.0)",
        "backward": "scaler.scale(loss).backward(); scaler.unscale_(optimizer); scaler.update()",
    },
    "state-lost: a counter behind fresh draws": {
        "setup": "seen = 0",
        "on_load": "torch.manual_seed(step)",
        "backward": "seen += 1; (loss * seen * torch.rand(())).backward()",
    },
    "draws-replayed": {"backward": "(loss * torch.rand(())).backward()"},
    "batches-skipped": {"on_load": "step += 1"},
    "resume-fails": {"on_load": "saved['epoch']"},
}


@pytest.fixture
def ask(audit):
    def asked(changes, **options):
        skip = ["unrepeatable", "data", "rng", "scaling"]
        return audit(SCRIPT.format(**USUAL | changes), nproc=1, skip=skip, **options)

    return asked


@pytest.mark.ci
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_habit_passes(ask, name):
    report = ask(HEALTHY[name])
    assert "resume" in report.passed, report


@pytest.mark.ci
@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_named(ask, name):
    report = ask(FAULTY[name])
    assert [each.slug for each in report.errors] == [name.partition(":")[0]], report


@pytest.mark.ci
@pytest.mark.parametrize(("saves", "launches"), [("pass", 0), ("torch.save(model.state_dict(), 'model.pt')", 1)])
def test_a_script_that_never_loads_costs_at_most_one_launch(audit, saves, launches):
    script = (
        SCRIPT[: SCRIPT.index("parts, step")] + f"for x in loader: model(x).sum().backward(); optimizer.step()\n{saves}"
    )
    with mock.patch.object(Session, "launch", autospec=True, side_effect=Session.launch) as launch:
        report = audit(script, nproc=1, skip=["unrepeatable", "data", "rng", "scaling"])
    assert "resume" in report.not_applicable, report
    assert sum(call.args[1] != "first run" for call in launch.call_args_list) == launches


IN_WORKERS = """
import os, torch
torch.manual_seed(0)
class Noisy(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + torch.rand(8)
rows = Noisy(torch.randn(16, 8))
sampler = torch.utils.data.DistributedSampler(rows, 1, 0)
loader = torch.utils.data.DataLoader(rows, 4, sampler=sampler, num_workers=1, persistent_workers={})
model, first = torch.nn.Linear(8, 8), 0
optimizer = torch.optim.SGD(model.parameters(), 0.1)
if os.path.exists("last.pt"):
    weights, first = torch.load("last.pt")
    model.load_state_dict(weights)
for epoch in range(first, 4):
    sampler.set_epoch(epoch)
    for x in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    torch.save((model.state_dict(), epoch + 1), "last.pt")
"""


@pytest.mark.parametrize("persistent", [False, True])
def test_draws_that_workers_replay_are_blamed_on_the_ranks_seed(audit, persistent):
    report = audit(IN_WORKERS.format(persistent), nproc=1, skip=["unrepeatable", "data", "rng", "scaling"])
    blamed = [(each.slug, each.locations[0].source) for each in report.errors]
    assert blamed == [("draws-replayed", "torch.manual_seed(0)")], report


ON_SIGTERM = "import signal; stop = []; signal.signal(signal.SIGTERM, lambda *_: stop.append(1))"


@pytest.mark.parametrize("changes", [{"due": "step in (5000, 9000)"}, {"setup": ON_SIGTERM, "due": "stop"}])
def test_a_save_without_an_interval_is_brought_forward(ask, changes):
    assert [each.slug for each in ask(changes | {"loaded": "['model']"}).errors] == ["optimizer-lost"]


def test_a_script_that_is_sent_a_signal_starts_no_program(ask):
    requeues = "if stop and os.path.exists(path): os.system('true'); raise RuntimeError('it was run')"
    report = ask({"setup": ON_SIGTERM, "due": "stop", "after_step": requeues})
    assert "resume" in report.passed, report


def test_a_save_that_cannot_be_reached_is_not_checked(ask):
    report = ask({"due": "os.path.exists('STOP')"})
    assert report.exit_status == 3 and "was not reached" in report.not_checked[0].reason, report


def test_an_option_that_resumes_is_suggested_and_then_has_to_work(ask):
    parser = (
        "import argparse; cli = argparse.ArgumentParser(); cli.add_argument('--resume'); cli.add_argument('--other')"
    )
    changes = {"setup": parser, "resumes": "cli.parse_args().resume"}
    assert "--resume-with='--resume {checkpoint}'" in ask(changes).not_applicable["resume"]
    assert "resume" in ask(changes, resume_with="--resume {checkpoint}").passed
    assert [each.slug for each in ask(changes, resume_with="--other 1").errors] == ["checkpoint-not-read"]


@pytest.mark.ci
def test_a_checkpoint_that_was_there_is_resumed_from_and_left_alone(ask, tmp_path):
    model = torch.nn.Linear(8, 8)
    state = {"model": model.state_dict(), "optimizer": torch.optim.Adam(model.parameters()).state_dict(), "step": 24}
    torch.save(state, path := tmp_path / "last.pt")
    before = path.read_bytes(), path.stat().st_mtime_ns
    report = ask({"path": str(path)})
    assert "resume" in report.passed, report
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before and [*tmp_path.iterdir()] == [path]


@pytest.mark.parametrize(
    "probe", ["steps.TrainingStepProbe._forward", "pieces.PieceProbe._add", "files.FileProbe._opening"]
)
def test_a_broken_probe_gives_no_pass(ask, probe):
    module, _, name = probe.partition(".")
    setup = f"from instep.check.resume.probes import {module}\n"
    setup += f"{module}.{name}.__wrapped__.__code__ = (lambda *_: 1 / 0).__code__"
    report = ask({"setup": setup})
    assert report.exit_status == 3 and "ZeroDivisionError" in report.not_checked[0].reason, report


def test_arguments_that_cannot_be_split_are_refused(ask):
    with pytest.raises(ValueError, match="cannot split --resume-with"):
        ask({}, resume_with="--name 'open")


SAVES_AT_ITS_END = """
import os, torch
torch.manual_seed(0)
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.Adam(model.parameters())
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    {on_load}
for _ in range(5000):
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
{before_save}
torch.save({{"model": model.state_dict(), "optimizer": optimizer.state_dict()}}, "last.pt")
"""


@pytest.mark.parametrize(
    ("on_load", "before_save", "status", "slugs"),
    [
        ("", "", 0, []),
        ("optimizer = torch.optim.Adam(model.parameters())", "", 1, ["optimizer-lost"]),
        ("", "model.half()", 3, []),
    ],
)
def test_a_launch_that_goes_on_from_a_finished_one(audit, on_load, before_save, status, slugs):
    script = SAVES_AT_ITS_END.format(on_load=on_load, before_save=before_save)
    report = audit(script, nproc=1, skip=["unrepeatable", "data", "rng", "scaling"])
    assert (report.exit_status, [each.slug for each in report.errors]) == (status, slugs), report
    assert ("resume" in report.passed) == (status == 0)
