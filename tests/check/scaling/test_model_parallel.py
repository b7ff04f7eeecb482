"""Model-parallel scripts through the `scaling` question, healthy and with a planted fault."""

from pathlib import Path

import pytest
from msgspec.structs import replace
from support import broken_probes

from instep.check.scaling.layouts import events
from instep.check.scaling.layouts.analysis.layout import Layout

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parents[2] / "support" / "layouts"
SKIP = "unrepeatable", "data", "rng", "drift"


def source(name):
    return (SCRIPTS / f"{name}.py").read_text()


@pytest.mark.parametrize(
    ("name", "arguments", "nproc", "against"),
    [
        ("sharded", "", 4, ""),
        pytest.param("staged", "--tp 2", 4, "--tp 1", marks=pytest.mark.ci),
        ("staged", "--schedule ScheduleInterleavedZeroBubble", 2, ""),
        ("sliced", "", 2, ""),
        pytest.param("sliced", "--accumulate 2", 1, "--accumulate 1 --batch 8", marks=pytest.mark.ci),
    ],
)
def test_a_healthy_script_passes(ask, name, arguments, nproc, against):
    report = ask(source(name), *arguments.split(), nproc=nproc, against=against, skip=SKIP)
    assert "scaling" in report.passed and not report.findings, report


@pytest.mark.parametrize(
    ("name", "fault", "slug"),
    [
        pytest.param("sharded", "input", "unsummed-gradient", marks=pytest.mark.ci),
        ("sharded", "twice", "gradient-scale"),
        ("sharded", "scale", "forward-differs"),
        ("sharded", "norm", "forward-differs"),
        ("sharded", "bias", "forward-differs"),
        pytest.param("sharded", "clip", "clip-norm-differs", marks=pytest.mark.ci),
        ("staged", "optimizer", "untrained-parameter"),
        ("staged", "scale", "gradient-scale"),
        pytest.param("sliced", "positions", "positions-restart", marks=pytest.mark.ci),
        ("sliced", "count", "local-mean"),
    ],
)
def test_a_planted_fault_is_named(ask, name, fault, slug):
    (error,) = ask(source(name), "--fault", fault, skip=SKIP).errors
    assert error.slug == slug and error.locations[0].source.endswith(f"# {fault}"), error


def test_a_reference_that_crashes_asks_for_against(ask):
    report = ask(source("staged"), "--tp", 2, nproc=4, skip=SKIP)
    assert not report.errors and "--against" in next(
        each.reason for each in report.not_checked if each.kind == "scaling"
    )


@pytest.mark.parametrize("wrong", [pytest.param("blocks.0.out", marks=pytest.mark.ci), "blocks.1.qkv"])
def test_a_wrong_layout_is_not_checked(ask, monkeypatch, wrong):
    """The script is healthy, and every layout that is tried has the elements of one parameter's shards reversed."""
    right = Layout._part

    def reversed_part(*args):
        part = right(*args)
        if part.name != wrong:
            return part
        runs = [events.runs_of(events.indices_of(each)[::-1]) for each in part.piece.index]
        index = tuple(runs[dim] if dim in part.splits else each for dim, each in enumerate(part.piece.index))
        return type(part)(**vars(part) | {"piece": replace(part.piece, index=index)})

    monkeypatch.setattr(Layout, "_part", reversed_part)
    report = ask(source("sharded"), skip=SKIP)
    assert not report.findings, report
    assert "could not be verified" in next(each.reason for each in report.not_checked if each.kind == "scaling")


@pytest.mark.parametrize(("module", "name"), list(broken_probes.probes("check/scaling/layouts")))
def test_a_broken_probe_gives_no_verdict(ask, module, name):
    script, fault = ("sliced", "positions") if name.endswith("_loaded") else ("sharded", "input")  # one has a loader
    report = ask(broken_probes.breaking(module, name) + source(script), "--fault", fault, skip=SKIP)
    assert report.exit_status == 3, report.findings
    assert "a broken probe" in next(each.reason for each in report.not_checked if each.kind == "scaling")
