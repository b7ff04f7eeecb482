import pytest

from instep.check import advice, events
from instep.check.launch_events import ProcessEvents, Run
from instep.report import catalogue

pytestmark = pytest.mark.quick


def advised(slug, *frameworks, **fields):
    run = Run([ProcessEvents("0", [events.Frameworks(frameworks)] if frameworks else [])], [])
    finding = catalogue.finding(slug, "", **fields)
    advice.adapt([finding], advice.frameworks_of(run))
    return finding.fix


def test_the_framework_that_runs_the_loop_is_asked_first():
    assert "max_grad_norm" in advised("clip-before-reduce", "trainer", "deepspeed")
    assert "gradient_clipping" in advised("clip-before-reduce", "deepspeed")
    assert "engine.backward" in advised("loss-divided-twice", "lightning", "deepspeed")


def test_the_general_fix_stays_where_no_framework_has_one():
    assert advised("clip-before-reduce") == catalogue.entries()["clip-before-reduce"].fix
    assert advised("set-order", "lightning") == catalogue.entries()["set-order"].fix


def test_a_fix_that_a_rule_wrote_stays():
    assert advised("clip-before-reduce", "trainer", fix="its own") == "its own"


def test_each_fix_is_for_a_framework_that_is_known():
    assert {name for entry in catalogue.entries().values() for name in entry.fixes} == set(catalogue.FRAMEWORKS)
