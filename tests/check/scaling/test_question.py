"""The `scaling` question, on small scripts with a known answer."""

import re

import pytest
from support.scaling_scripts import SCRIPTS

# One of each way to build the reference, to decide and to blame. The others are variations of these.
QUICK = {
    "uneven last batch",
    "sum over a constant batch size",
    "sum hidden by clipping",
    "accumulation divided by the world",
    "token mean with left padding",
    "masks drawn in collate",
    "a fault of one in 100,000",
    "noise from three libraries",
    "noise on a sorted batch",
    "a view by the batch size",
    "mixup",
    "an input that is not recorded",
    "BatchNorm without a loader",
    "gradients summed by hand",
    "gathered labels without their offset",
    "schedule sized for one rank's batch",
    "clipping of scaled gradients",
    "gradients of zero",
    "gradients that are not finite",
    "a constant number of ranks in the loss",
}
IN_CI = {"a slice by a bare batch size", "a loss of slices by a bare batch size"}
ON_THREE = ["fixed batch", "accumulation divided by the world", "sum over the global batch", "rows of a shard"]


def trials():
    assert (QUICK | IN_CI).issubset(SCRIPTS)
    for name in SCRIPTS:
        yield pytest.param(name, 2, marks=[pytest.mark.slow] * (name not in QUICK) + [pytest.mark.ci] * (name in IN_CI))
    for name in ON_THREE:
        yield pytest.param(name, 3, marks=[pytest.mark.slow] * (name != ON_THREE[1]))
    yield pytest.param("token mean with left padding", 4, marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "ranks"), list(trials()))
def test_answer(ask, name, ranks):
    script = SCRIPTS[name]
    report = ask(script.text, nproc=ranks)
    answer, _, words = script.answer.partition(" ")
    found = [each for each in report.findings if each.kind in ("scaling", "rounding") and each.slug != "float-rounding"]
    if answer == "abstain":
        [reason] = [each.reason for each in report.not_checked if each.kind == "scaling"]
        assert words in reason and not found and "scaling" not in report.passed
        assert script.line is None or f"train.py:{script.line}" in reason
    elif answer == "pass":
        assert "scaling" in report.passed and not found, report
    else:
        wanted = (answer, words) if answer in ("note", "warning") else ("error", answer)
        assert [(each.severity, each.slug, each.locations[0].line) for each in found] == [(*wanted, script.line)], (
            report
        )
        assert ("scaling" in report.passed) == (answer == "note")


def test_a_deep_relu_net_is_far_apart_and_only_by_rounding(ask):
    report = ask(SCRIPTS["a deep ReLU net"].text)
    [note] = report.findings
    assert (note.kind, note.severity) == ("rounding", "note") and "scaling" in report.passed
    assert float(re.search(r"differ by ([\d.]+)%; in float64 the difference vanishes", note.details[0])[1]) > 0.01
    assert max(layer.float64 for layer in note.layers) < 1e-12


@pytest.mark.gpu
def test_on_real_gpus(ask):
    text = SCRIPTS["a deep ReLU net"].text.replace("torch.manual_seed(0)", "torch.cuda.set_device(rank)", 1)
    text = text.replace("X = ", "torch.manual_seed(0)\nX = ", 1)
    assert "scaling" in ask(text, device="cuda").passed
    summed = text.replace("y.cuda())", 'y.cuda(), reduction="sum")')
    assert [each.slug for each in ask(summed, device="cuda").errors] == ["summed-loss"]
