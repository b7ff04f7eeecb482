"""A pass needs evidence: what could not be observed, run or compared is not checked."""

import pytest
from support import broken_probes
from support.check_scripts import PRELUDE

from instep.check import driver
from instep.check.answer import Answer, evidence
from instep.report import Finding, Report

pytestmark = pytest.mark.ci

# It gives every probe something to observe.
BUSY = """
build(nn.Unflatten(1, (1, 8)), nn.Conv1d(1, 1, 1), nn.Flatten())
torch.manual_seed(rank + 1)
torch.set_rng_state(torch.get_rng_state())
torch.empty(3), nn.Identity().to_empty(device="cpu"), F.scaled_dot_product_attention(*torch.ones(3, 1, 2, 2))
scaler = torch.amp.GradScaler("cpu", enabled=False)
scaler.scale(torch.ones(())), scaler.unscale_(optimizer)
optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(model.parameters(), 100) and None)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda tick: 1 / (1 + tick * world))
for a, b in dealt(data) if {loader} else zip(x[rank::world].split(8), data[rank::world][1].split(8)):
    loss = F.cross_entropy(model(a + torch.randn_like(a)), b, reduction="sum")
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
dist.all_reduce(total := errors(DataLoader(made(16), 8)).sum())
total.item()
"""
# This script saves nothing, and neither splits nor flattens its model. The tests of those features break their probes.
ELSEWHERE = ".resume.", ".layouts.", ".flat_parameters"


def probes():
    for module, name in broken_probes.probes():
        if not any(part in module for part in ELSEWHERE):
            marks = [pytest.mark.slow] * (".scaling." in module)
            yield pytest.param(module, name, id=f"{module.removeprefix('instep.check.')}.{name}", marks=marks)


def test_the_probes_are_found():
    assert {each.values[0].split(".")[2] for each in probes()} >= {"probes", "shorten", "data", "rng", "scaling"}


@pytest.mark.parametrize(("module", "name"), list(probes()))
def test_a_broken_probe_gives_no_pass(audit, module, name):
    script = broken_probes.breaking(module, name) + PRELUDE + BUSY.format(loader=not module.endswith(".rows"))
    is_scalings = ".scaling." in module
    report = audit(script, skip=["unrepeatable", "data", "rng"] if is_scalings else [], ignore=["summed-loss"])
    reasons = {each.kind: each.reason for each in report.not_checked}
    assert report.exit_status == 3 and "a broken probe" in reasons["scaling"], report
    assert is_scalings or not report.passed


@pytest.mark.parametrize(
    ("answer", "severity", "ending"),
    [
        (Answer(examined=evidence(rank=2, step=1)), None, (["data"], [], 0)),
        (Answer(examined=evidence(rank=2, step=0)), None, ([], ["data"], 3)),
        (Answer(), "note", ([], ["data"], 3)),
        (Answer(examined="2 ranks", gaps=["a launch crashed"]), None, ([], ["data"], 3)),
        (Answer(examined="2 ranks", gaps=["a launch crashed"]), "warning", ([], ["data"], 3)),
        (Answer(examined="2 ranks"), "warning", ([], [], 0)),
        (Answer(examined="2 ranks"), "error", ([], [], 1)),
        (Answer(not_applicable="one process"), None, ([], [], 0)),
    ],
)
def test_how_a_question_ends(answer, severity, ending):
    findings = [Finding(kind="data", slug="s", message="m", severity=severity)] if severity else []
    report = driver.conclude(Report(findings=findings), {"data": answer}, frozenset())
    assert (report.passed, [each.kind for each in report.not_checked], report.exit_status) == ending
    assert [*report.examined] == report.passed


def reason(report, kind):
    assert report.exit_status == 3 and kind not in report.passed, report
    return next(each.reason for each in report.not_checked if each.kind == kind)


def test_one_process_passes_what_applies_to_it(audit):
    alone = PRELUDE.replace('dist.init_process_group("gloo")', "").replace(
        "dist.get_rank(), dist.get_world_size()", "0, 1"
    )
    report = audit(alone.replace("DDP(", "(") + "train(DataLoader(data, 8, shuffle=True))", skip=[])
    assert report.ok and [*report.not_applicable] == ["hang", "drift", "scaling", "resume"]
    assert report.examined["data"] == "1 rank, 2 epochs, 48 samples"
    assert report.examined["unrepeatable"] == "2 runs, 1 rank, 12 iterations"


@pytest.mark.parametrize(
    ("death", "words"),
    [("os._exit(7)", "status 7"), pytest.param("1 / 0", "ZeroDivisionError", marks=pytest.mark.slow)],
)
def test_a_dataset_that_fails_in_a_forked_process(audit, death, words):
    script = f"""
pid = os.getpid()
class Rows(TensorDataset):
    def __getitem__(self, index):
        return data[index] if os.getpid() == pid else {death}
train(dealt(Rows(x)))
"""
    assert words in reason(audit(PRELUDE + script, skip=["unrepeatable", "scaling"]), "data")


@pytest.mark.parametrize(
    ("kind", "script"),
    [
        ("hang", "for i, (a, b) in enumerate(DataLoader(Subset(made(900), range(rank, 600 + 80 * rank, 2)), 8)):\n"
            "    step(a, b)\n    if i == 0: assert first"),
        ("data", "class Stream(IterableDataset):\n    def __iter__(self):\n        assert first\n"
            "        return ((row, 0) for row in rows[rank::world])\n"
            "rows = torch.randn(900, 8)\ntrain(DataLoader(Stream(), 8))"),
        ("data", "train(dealt(data))\nassert first\nheld = made(21)\n"
            "dist.all_reduce(errors(DataLoader(held, 4, sampler=DistributedSampler(held, shuffle=False))).mean())"),
    ],
    ids=["uneven epochs", "a long stream", "padding"],
)  # fmt: skip
@pytest.mark.slow
def test_a_later_launch_that_crashes(audit, kind, script):
    first = 'first = os.environ["INSTEP_CHECK"].endswith("-0")\n'
    assert "AssertionError" in reason(audit(PRELUDE + first + script, skip=["unrepeatable", "scaling"]), kind)


@pytest.mark.parametrize(
    ("size", "epochs", "words"),
    [
        (640, 3, "the script crashed with NameError"),
        pytest.param(48, 100_000, "a longer run did not get past", marks=pytest.mark.slow),
    ],
)
def test_a_crash_that_only_the_shortened_job_reaches(audit, size, epochs, words):
    script = f"{PRELUDE}train(dealt(made({size})), {epochs})\ntorch.save(modle, 'model.pt')"
    report = audit(script, skip=["unrepeatable", "scaling"])
    assert not report.passed and "modle" in report.traceback
    assert words in reason(report, "data") and f"train.py:{len(script.splitlines())}" in reason(report, "data")


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [
        """
loader = dealt(made(2400))
for epoch in range(1000):
    loader.sampler.set_epoch(epoch)
    assert len([step(a, b) for a, b in loader]) == 150
""",
        """
loader, done = dealt(data), []
for epoch in range(40):
    loader.sampler.set_epoch(epoch)
    done += [step(a, b) for a, b in loader]
assert len(done) == 120
""",
    ],
    ids=["whole epochs", "every epoch"],
)
def test_a_crash_that_the_shortening_made_is_cleared_by_a_longer_run(audit, script):
    report = audit(PRELUDE + script)
    assert report.ok and not report.traceback, report


MESH = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
mesh = init_device_mesh("cpu", (world // 2, 2), mesh_dim_names=("rows", "columns"))
model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
parallelize_module(model, mesh["columns"], {{"0": ColwiseParallel(), "1": RowwiseParallel()}})
fully_shard(model, mesh=mesh["rows"])
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
train(DataLoader(data, 4, sampler=DistributedSampler(data, {sampler})))
"""
SUBGROUPS = """
groups = [dist.new_group(range(first, world, 2)) for first in range(2)]
torch.manual_seed(rank % 2)
model = DDP(nn.Linear(8, 8), process_group=groups[rank % 2])
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
train(DataLoader(data, 4, sampler=DistributedSampler(data, {sampler})))
"""


@pytest.mark.slow
@pytest.mark.parametrize("layout", [MESH, SUBGROUPS], ids=["mesh", "subgroups"])
def test_the_data_parallel_axis_is_judged_beside_another(audit, layout):
    def check(sampler):
        return audit(
            PRELUDE.removesuffix("build()\n") + layout.format(sampler=sampler),
            nproc=4,
            skip=["unrepeatable", "scaling", "drift"],
        )

    assert {"data", "rng"} <= {*check("2, rank // 2").passed}
    assert [each.slug for each in check("2, 0").errors] == ["same-batches"]
    assert [each.slug for each in check("2, rank // 2, seed=100 * (rank // 2)").errors] == ["ranks-overlap"]
    by_rank = check("4, rank")
    if layout == MESH:
        assert [each.slug for each in by_rank.errors] == ["batches-differ"]
    else:
        assert "cannot tell what they should share" in reason(by_rank, "data")


@pytest.mark.slow
@pytest.mark.parametrize("reduces", [True, False])
def test_ranks_with_weights_of_their_own_are_replicas_if_they_reduce_gradients(audit, reduces):
    script = f"""
shared = nn.Linear(8, 8)
torch.manual_seed(rank + 1)
model = nn.Sequential(shared, nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
if {reduces}:
    optimizer.register_step_pre_hook(lambda *_: [dist.all_reduce(each.grad) for each in shared.parameters()] and None)
train(dealt(data))
"""
    report = audit(PRELUDE.removesuffix("build()\n") + script, skip=["unrepeatable", "scaling", "drift", "hang"])
    assert ("data" in report.passed) == reduces == report.ok, report


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_tensors_on_a_gpu_are_read_without_a_fork(audit, device):
    script = """
model = DDP(nn.Linear(8, 8).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
train(dealt(TensorDataset(x.cuda(), x.argmax(1).cuda())))
"""
    report = audit(PRELUDE + script, device=device, skip=["unrepeatable", "scaling"])
    assert report.examined["data"] == "2 ranks, 2 epochs, 48 samples", report
