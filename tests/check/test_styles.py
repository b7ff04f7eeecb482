"""The audits, on short scripts in many styles."""

import pytest
from support.check_scripts import FAULTY, HEALTHY, MILD, PRELUDE

pytestmark = pytest.mark.ci


# Each script takes over a second, so the default run has one or two for each question and each way of loading data.
DEFAULT = {
    "a global batch that each rank slices",
    "a stream that skips, and shuffles in a buffer",
    "padding that is cut off after gathering",
    "weight noise and random projections",
    "uneven, cut to the shortest",
    "listings that are sorted, or that do not reach the training",
    "ranks-overlap: the rank in the sampler's seed",
    "same-order: no loader",
    "samples-dropped: sliced and then sampled",
    "eval-leak: slices that overlap",
    "eval-padding: a mean of means",
    "workers-overlap: augmented stream not split by worker",
    "shared-by-workers: a stream's own generator",
    "repeated-each-step: one seed for every sample",
    "seeded-too-late",
    "set-order: pop",
    "listing-order: os.listdir(folder)",
    "uneven-loop: a long loop over slices",
}


def mostly_slow(scripts):
    assert DEFAULT.issubset(HEALTHY | FAULTY)
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in DEFAULT)) for name in scripts]


@pytest.mark.parametrize("name", mostly_slow(HEALTHY))
def test_a_healthy_habit_passes(audit, name):
    report = audit(PRELUDE + HEALTHY[name])
    assert report.ok and not report.findings, report


@pytest.mark.parametrize("name", mostly_slow(FAULTY))
def test_a_fault_is_named_at_its_line(audit, name):
    report = audit(PRELUDE + FAULTY[name])
    fault, *others = report.errors + report.warnings
    assert not others, others
    assert (fault.slug, fault.severity) == (name.partition(":")[0], "warning" if name in MILD else "error"), report
    assert fault.locations[0].source.endswith("# here"), report


def test_padding_that_is_gathered_names_the_gather(audit):
    [fault] = audit(PRELUDE + FAULTY["eval-padding: objects that are gathered"]).warnings
    assert ["all_gather_object" in each.source for each in fault.locations] == [False, True, False], fault


@pytest.mark.parametrize(
    ("draw", "weight"), [("build(nn.Dropout())", "mild"), ("model.register_forward_pre_hook(add_noise)", "serious")]
)
def test_a_shared_stream_is_weighed_by_its_use(audit, draw, weight):
    noise = "add_noise = lambda module, args: args[0] + torch.randn_like(args[0])\n"
    report = audit(f"{PRELUDE}{noise}{draw}\ntrain(dealt(data))", nproc=3)
    [fault] = report.findings
    assert (fault.slug, fault.ranks) == ("shared-by-ranks", [0, 1, 2]) and "rng" not in report.passed
    assert fault.details[-1].startswith(weight) and report.exit_status == (weight == "serious")


def test_an_unknown_source_is_an_error_that_says_so(audit):
    script = """
scale = open("/dev/urandom", "rb").read(8)
train(dealt(TensorDataset(x * torch.tensor([*scale]), data[:][1])))
"""
    report = audit(PRELUDE + script, skip=["data", "scaling"])
    assert [error.slug for error in report.errors] == ["source-unknown"]
    assert "the model's inputs at step 0, and their losses differ by up to" in report.errors[0].details[0]


def test_kernels_that_vary_on_a_gpu_are_a_note(audit):
    layers = "build(nn.Unflatten(1, (1, 8)), nn.Conv1d(1, 1, 1), nn.Flatten())\n"
    [note] = audit(f"{PRELUDE}{layers}train(dealt(data))").findings
    assert (note.slug, note.severity) == ("cuda-kernels", "note") and "convolution" in note.message


def test_nan_is_no_pass(audit):
    report = audit(PRELUDE + "train(dealt(TensorDataset(x.log(), data[:][1])))")
    assert "unrepeatable" not in report.passed
    assert "NaN" in next(each.reason for each in report.not_checked if each.kind == "unrepeatable")


def test_a_long_job_crosses_an_epoch_and_reaches_its_last_batch_and_its_evaluation(audit):
    script = """
many, sizes = made(200_006), []
for epoch in range(90):
    loader = dealt(many)
    loader.sampler.set_epoch(epoch)
    for a, b in loader:
        step(a, b)
        sizes.append(len(a))
assert len(sizes) < 50 and set(sizes) == {3, 8}
errors(DataLoader(made(100_000), 8))
"""
    report = audit(PRELUDE + script)
    assert report.ok, report
    assert {(lane.role, lane.epoch) for lane in report.seen} >= {("train", 0), ("train", 1), ("eval", 0)}
    assert report.seen[0].total == 100_003


def test_a_heavy_model_gets_smaller_batches(audit):
    script = """
build(nn.Linear(8, 130_000), nn.Linear(130_000, 8))
train(DataLoader(data, 12, sampler=DistributedSampler(data)))
"""
    report = audit(PRELUDE + script)
    assert report.ok and any("reduced to 8 samples" in remark for remark in report.remarks), report


def test_a_script_that_cannot_bear_shortening_runs_without_it(audit):
    script = "count = sum(1 for _ in dealt(made(480)))\nassert count == 30\ntrain(dealt(data))"
    report = audit(PRELUDE + script)
    assert report.ok and not any("shortened" in remark for remark in report.remarks), report


def test_uneven_epochs_that_are_too_long_to_try_are_no_pass(audit):
    script = """
loader = DataLoader(Subset(made(900_000), range(400_000 * rank, 400_000 + 480_000 * rank)), 8)
for index, (a, b) in enumerate(loader):
    if index == 500:
        break
    step(a, b)
dist.barrier()
"""
    report = audit(PRELUDE + script)
    assert not report.errors and "hang" not in report.passed
    assert "50,000 iterations on rank 0 and 60,000 iterations on rank 1" in report.not_checked[0].reason
