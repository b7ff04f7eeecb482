"""Recording leaves the job as it is, and two equal runs are found equal."""

import pytest
import torch.distributed.fsdp
import torch.distributed.tensor.parallel  # noqa: F401  (imported once, and not in every rank)
from support.recording import compare, record

from instep.record import events

pytestmark = pytest.mark.filterwarnings("ignore")

FEATURES = [
    *["autocast", "closure", "custom operator", "dispatch mode", "double backward", "fsdp", "fx", "inference", "lazy"],
    *["sparse", "tensor parallel", "thread", "vmap", "aot_eager"],
    *[pytest.param(each, marks=pytest.mark.torchscript) for each in ("script", "trace")],
    pytest.param("compiled conversions", marks=[pytest.mark.slow, pytest.mark.ci]),
    *[pytest.param(each, marks=pytest.mark.slow) for each in ("compiled optimizer", "inductor")],
]


@pytest.mark.parametrize("depth", events.DEPTHS)
@pytest.mark.parametrize("script", ["planted.py", pytest.param("styled.py", marks=pytest.mark.slow)])
def test_each_depth_keeps_the_bits_and_finds_equal_runs_equal(tmp_path, script, depth):
    stock = record(tmp_path / "stock", script, depth=None, ranks=2)
    assert record(tmp_path / "a", script, depth=depth, ranks=2) == stock
    assert record(tmp_path / "b", script, depth=depth, ranks=2) == stock
    report = compare(tmp_path / "a", tmp_path / "b")
    assert (report.exit_status, report.passed, report.findings) == (0, ["unrepeatable"], [])


@pytest.mark.parametrize("feature", FEATURES)
def test_features_of_torch(tmp_path, feature):
    ranks = 2 if feature in ("fsdp", "tensor parallel") else 1
    stock = record(tmp_path / "stock", "features.py", feature, depth=None, ranks=ranks)
    assert stock[0]
    for name in "ab":
        assert record(tmp_path / name, "features.py", feature, ranks=ranks) == stock
    report = compare(tmp_path / "a", tmp_path / "b")
    assert report.exit_status == 0, report
    assert ("no optimizer step" if feature == "compiled optimizer" else "steps 0-2") in report.examined["unrepeatable"]


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["lightning", "transformers"])
@pytest.mark.ci
def test_frameworks(tmp_path, framework):
    module = pytest.importorskip(framework)
    assert module.Trainer  # imported once, and not in every rank
    stock = record(tmp_path / "stock", "frameworks.py", framework, depth=None)
    for name in "ab":
        assert record(tmp_path / name, "frameworks.py", framework, depth="step") == stock
    report = compare(tmp_path / "a", tmp_path / "b")
    assert (report.exit_status, report.errors) == (0, []), report
    assert "steps 0-1" in report.examined["unrepeatable"] and "saved" in report.examined["unrepeatable"]
