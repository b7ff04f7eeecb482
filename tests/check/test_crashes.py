"""A crash that instep caused is not called the script's, and its traceback is shown whole."""

import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest

from instep.check import events, fake_cuda
from instep.check.launch import whole_tracebacks
from instep.check.launch.crashes import Crash
from instep.torch_compat import patch

OWN = Path(fake_cuda.__file__).with_name("placement.py")
FIXED = (Path(__file__).parents[1] / "corpus" / "missing-set-epoch" / "fixed.py").read_text()
SCRIPTS = '  File "/project/train.py", line 3, in <module>\n    model(x)\n'


def crash(error, frames="", **circumstances):
    text = f"Traceback (most recent call last):\n{SCRIPTS}{frames}{error}\n"
    return Crash(events.Crashed(error, text), "", 1, **circumstances)


def own(source):
    return f'  File "{OWN}", line 1, in call\n    {source}\n'


@pytest.mark.quick
@pytest.mark.parametrize(
    ("crashed", "cause"),
    [
        (crash("KeyError: 1", own("index = marks[key]")), "its own code failed"),
        (crash("RuntimeError: shapes", own("return function(*args, **kwargs)")), None),
        (crash("KeyError: 1", own("value = hook(x)") + SCRIPTS), None),
        (crash("RuntimeError: A view was created in no_grad mode", is_altered=True), "it altered the script"),
        (crash("RuntimeError: 0 active drivers ([])", is_simulated=True), "simulates CUDA"),
        (crash("RuntimeError: x must be a CUDA tensor"), None),
        (crash("RuntimeError: Cannot use ReduceOp.BAND with Gloo", is_simulated=True), "gloo instead of NCCL"),
        (crash("torch.OutOfMemoryError: CUDA out of memory."), "this machine's GPUs"),
        (crash("OSError: Network is unreachable", was_refused=True), "its sandbox"),
    ],
)
def test_whose_crash_it_is(crashed, cause):
    if cause:
        assert cause in crashed.sentence() and "the script crashed" not in crashed.sentence()
        assert crashed.shown == crashed.exception.traceback.strip()
    else:
        assert crashed.sentence().startswith("the script crashed") and str(OWN) not in crashed.shown


@pytest.mark.quick
def test_hidden_frames_are_put_back_in_their_places(monkeypatch):
    monkeypatch.setattr(patch, "before_hiding", [])
    whole_tracebacks.install()
    library = SimpleNamespace(inner=lambda: None, outer=lambda: library.inner())
    inside = {"__name__": "instep.example"}
    exec("def passes(original): return original()\ndef fails(original): raise ValueError", inside)
    patch.wrap(library, "inner", inside["fails"])
    patch.wrap(library, "outer", inside["passes"])
    with pytest.raises(ValueError) as caught:
        library.outer()
    lines = whole_tracebacks.format_exception(caught.value).splitlines()
    names = [line.rpartition(" in ")[2] for line in lines if line.startswith("  File")]
    assert names[1:] == ["wrapper", "passes", "<lambda>", "wrapper", "fails"]
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), ValueError)


@pytest.mark.slow
@pytest.mark.ci
def test_a_crash_in_one_of_insteps_own_runs(audit):
    script = FIXED.replace("loss.backward()", "assert dist.get_world_size() > 1; loss.backward()")
    report = audit(script, skip=["unrepeatable", "data", "rng"])
    (reason,) = [each.reason for each in report.not_checked if each.kind == "scaling"]
    assert "instep is the likely cause" in reason and "the script crashed" not in reason
    assert report.traceback.endswith("AssertionError") and "launch/rank.py" in report.traceback


@pytest.mark.slow
def test_a_crash_for_want_of_a_gpu(audit):
    report = audit("import torch\ntorch.cuda.CUDAGraph()")
    assert "simulates CUDA" in report.not_checked[0].reason and "fake_cuda/kernels.py" in report.traceback


def test_the_colour_codes_of_an_error_are_left_out():
    found = crash("UnpicklingError: load it only \x1b[1mif you trust it\x1b[0m")
    assert found.summary == "crashed with UnpicklingError: load it only if you trust it"
    assert found.traceback.endswith("only if you trust it")


def test_an_error_that_is_cut_short_says_so():
    assert crash("ValueError: " + "abc " * 100).summary.endswith(" abc...")
