"""A loss that depends on what earlier shards left in the script's variables is refused, and nothing else is."""

import io
import linecache
import textwrap
import warnings
from contextlib import redirect_stdout

import pytest
import torch
from support.forked_ranks import on_ranks
from support.scripts_in_memory import run_script

import instep

SCRIPT = """
import collections, functools, itertools, types, numpy as np, torch, instep
from torch import nn
instep.seed(0)
model, data = nn.Linear(4, 4), torch.randn(48, 4)
class Meter:
    def __init__(self):
        self.total = self.count = 0
    def update(self, value):
        self.total, self.count = self.total + value, self.count + 1
    @property
    def mean(self):
        return self.total / max(self.count, 1)
class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, factor: (setattr(ctx, "factor", factor), x.clone())[1])
    backward = staticmethod(lambda ctx, gradient: (gradient * -ctx.factor, None))
class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.calls = [], 0
    def forward(self, x):
        self.rows.append(x.detach())
        return x - torch.cat(self.rows).mean()
class Late(Queue):
    def forward(self, x):
        self.calls += 1
        return x * (2 if self.calls > 10 else 1)
CALLS = 0
def warmed(loss):
    global CALLS
    CALLS += 1
    return loss * min(1, CALLS / 100)
def logged_loss(x, number, meter):
    loss = model(x).square().mean()
    meter.update(loss.item())
    if number % 2 == 0:
        print(number)
    return loss, meter.count
def scaled(shards):
    factor = 1
    for x in shards:
        yield x * (factor := factor + 1)
{open}
{before}
run = instep.Exact(model, shards=4, ignore_buffers=ignored)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in run.loader(data, 8):
    for {head}:
{body}
        run.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    {after}
result.append({result})
{close}
"""
LOSS = "loss = model(x).square().mean()"


def script(body, before="", head="x in step", after="pass", result="None", in_function=True):
    blanks = {"body": textwrap.indent(body, " " * 8), "before": before, "head": head, "after": after, "result": result}
    top, rest = SCRIPT.split("{open}")
    rest = rest.format(close="", **blanks)
    return top + (f"def main():{textwrap.indent(rest, '    ')}\nmain()\n" if in_function else rest)


def outcome(source, ignored=()):
    """The refusal; or the fingerprint, the script's result and its output."""
    try:
        with redirect_stdout(output := io.StringIO()), warnings.catch_warnings(action="error", category=UserWarning):
            names = run_script(source, result=[], ignored=ignored)
    except instep.ExactError as error:
        return str(error)
    return instep.fingerprint(names["model"]), names["result"][0], output.getvalue()


CARRIED = {  # the name in the message, and the script
    "baseline": (f"{LOSS}\nbaseline = 0.9 * baseline + loss.item()\nloss = (loss - baseline) ** 2", "baseline = 0.0"),
    "hidden": ("out = model(x + hidden)\nhidden = out.detach()\nloss = out.square().mean()", "hidden = 0"),
    "center": (
        "out = model(x)\ncenter.lerp_(out.detach()[0], 0.1)\nloss = (out - center).square().mean()",
        "center = torch.zeros(4)",
    ),
    "bank": (
        "bank.append(x)\nloss = model(torch.cat(list(bank))).square().mean()",
        "bank = collections.deque(maxlen=3)",
    ),
    "counts": (f"counts[0] += 1\n{LOSS} / counts.sum()", "counts = np.zeros(2)"),
    "state['n']": (f"state['n'] += 1\n{LOSS} / state['n']", "state = {'n': 0}"),
    "meter.total": (f"{LOSS}\nmeter.update(loss.item())\nloss = loss * meter.mean", "meter = Meter()"),
    "CALLS": ("loss = warmed(model(x).square().mean())",),
    "ticks": (f"{LOSS} / next(ticks)", "ticks = itertools.count(1)"),
    "enumerate": (f"{LOSS} / (i + 1)", "", "i, x in enumerate(step)"),
    "factor": (LOSS, "", "x in scaled(step)"),
    "seen": ("seen += 1\nloss = Reversed.apply(model(x), seen).sum()", "seen = 0"),
    "turn": (f"turn += 1\n{LOSS}\nif turn > 10:\n    loss = loss * 2", "turn = 0"),
    "skips": (f"skips += 1\nif skips % 3 == 0:\n    continue\n{LOSS}", "skips = 0"),
    "rows": ("loss = outer(x).square().mean()", "outer = nn.Sequential(model, Queue())"),
    "calls": ("loss = outer(x).square().mean()", "outer = nn.Sequential(model, Late())"),
}
DIFFERING = {
    "first": (f"if first is None:\n    first = x.std()\n{LOSS} / first", "first = None"),
    "level": (
        f"{LOSS}\ntotal += x.sum().item()\nloss = loss * level",
        "total, level = 0, 1.0",
        "x in step",
        "level = total",
    ),
    "run.rank": (f"{LOSS} * (1 + run.rank)",),
    "get_rank()": (f"{LOSS} * (1 + torch.distributed.get_rank())",),
}
COUNTED = "\nturns += 1\nkept.append(turns)\ntotal.add_(1)\nprint('shard')"
RIGHT = {  # the last entry says whether a shard is repeated
    "logs": (LOSS, "", False),
    "a step's own number": (f"{LOSS} * (run.step + step.shard + 1)", "", False),
    "an index that is only logged": ("loss, count = logged_loss(x, turns, meter)", "meter = Meter()", False),
    "a buffer that is overwritten": (
        "held.copy_(x)\nloss = model(held).square().mean()",
        "held = torch.zeros(2, 4)",
        False,
    ),
    "a device by the rank": ("loss = model(x.to(devices[run.rank])).square().mean()", "devices = ['cpu'] * 2", False),
    "a cache": (f"if mask is None:\n    mask = torch.ones(len(x), 4)\n{LOSS} * mask.mean()", "mask = None", True),
    "a counter without effect": (f"{LOSS} * (turns >= 0)", "", True),
    "a rank without effect": (f"{LOSS} * (run.rank < 2)", "", None),
}


@pytest.mark.parametrize("ranks", [1, 2])
def test_state_that_reaches_the_loss_is_refused_by_its_name(ranks):
    cases = CARRIED | (DIFFERING if ranks > 1 else {})

    def work():
        return {name: outcome(script(*case, in_function=ranks == 1)) for name, case in cases.items()}

    for found in on_ranks(ranks, work):
        assert {name: each for name, each in found.items() if f"{name}`" not in each} == {}


def test_state_that_only_moves_a_gradients_elements_is_refused():
    before = """
class Rolled(Reversed):
    backward = staticmethod(lambda ctx, gradient: (gradient.roll(ctx.factor, 1), None))
seen = 0
"""
    body = "seen += 1\nloss = (Rolled.apply(model(x), seen % 3) * torch.arange(4)).sum()"
    (found,) = on_ranks(1, lambda: outcome(script(body, before)))
    assert "seen`" in found


def test_watching_a_shard_takes_no_block_larger_than_a_gradient():
    before = "model, data, level = nn.Linear(4096, 4096), torch.randn(8, 4096), 1.0"

    def work():
        with torch.profiler.profile(profile_memory=True) as profile:
            run_script(script(f"{LOSS} * level", before, in_function=False), result=[], ignored=())
        return max(each.self_cpu_memory_usage for each in profile.events())

    assert on_ranks(1, work) == [4096 * 4096 * 4]


LIBRARY = """
CALLS = 0
def warmed(loss):
    global CALLS
    CALLS += 1
    return loss * min(1, CALLS / 100)
class Centered:
    def __init__(self):
        self.center = None
    def __call__(self, x):
        self.center = x.detach() if self.center is None else (self.center + x.detach()) / 2
        return x - self.center / 2
class Counted:
    calls = 0
    def apply(self, x):
        self.calls += 1
        return x
class Late(Counted):
    def apply(self, x):
        self.calls += 1
        return x * 2 if self.calls > 10 else x
STATE = {"history": []}
def _level(x):
    STATE["history"].append(x.sum().item())
    return sum(STATE["history"])
def leveled(x):
    return x * _level(x)
class Pipeline:
    def __init__(self):
        self.stage = Centered()
    def __call__(self, x):
        return self.stage(x)
"""
INSTALLED = f"""
library = types.ModuleType("library")
vars(library)["__file__"] = "site-packages/library.py"
__import__("sys").modules["library"] = library
exec(compile({LIBRARY!r}, "site-packages/library.py", "exec"), vars(library))
centered, counted, repeated = library.Centered(), library.Counted(), open(__import__("os").devnull, "wb")
"""


def test_state_in_a_library_is_refused_at_any_depth_if_it_changes_the_loss():
    def work():
        linecache.cache[file] = len(LIBRARY), None, LIBRARY.splitlines(keepends=True), file
        before = f"{INSTALLED}\npipeline, late = library.Pipeline(), library.Late()"
        for name, call in {
            "`CALLS`": "library.warmed",
            "`centered.center`": "centered",
            "`pipeline.stage.center`": "pipeline",
            "`STATE['history']`": "library.leveled",
            "`late.calls`": "late.apply",
        }.items():
            assert name in outcome(script(f"loss = {call}(model(x)).square().sum()", before)), name
        assert harmless() == (24, 0)
        del linecache.cache[file]
        assert "`library.warmed`" in outcome(script("loss = library.warmed(model(x).sum())", INSTALLED))
        assert harmless()[1] == 1

    def harmless():
        body = "loss = counted.apply(model(x)).sum()\nrepeated.write(b'x' * step.verifying)"
        source = script(body, INSTALLED, result="(counted.calls, repeated.tell())")
        (bits, found, _), (plain_bits, plain, _) = outcome(source), outcome(source, "*")
        assert bits == plain_bits and plain == (24, 0)
        return found

    file = "site-packages/library.py"
    on_ranks(1, work)


def test_state_in_a_compiled_object_is_refused():
    body = "digest.update(b'x')\nloss = model(x).sum() * digest.intdigest()"
    source = script(body, "digest = __import__('xxhash').xxh32()")
    assert "`digest.intdigest`" in on_ranks(1, outcome, source)[0]


def test_a_loop_without_a_source_file_is_tested_by_a_repeat():
    def work():
        with pytest.raises(instep.ExactError, match="a variable in <string>"):
            exec(script(*CARRIED["baseline"]), {"__name__": "__main__", "result": [], "ignored": ()})
        for in_function in False, True:
            source = script(f"{LOSS}\nturns += 1", "turns = 0", result="turns", in_function=in_function)
            exec(source, names := {"__name__": "__main__", "result": [], "ignored": ()})
            assert (instep.fingerprint(names["model"]), *names["result"]) == outcome(source)[:2]

    on_ranks(1, work)


def test_scripts_that_are_right_keep_their_bits_their_variables_and_their_output():
    def work():
        found = {}
        for name, (body, before, repeats) in RIGHT.items():
            before += "\nturns, kept, total, repeated = 0, [], torch.zeros(()), open(__import__('os').devnull, 'wb')"
            body += f"{COUNTED}\nrepeated.write(b'x' * step.verifying)"
            for in_function in False, True:
                source = script(
                    body, before, result="(turns, kept, int(total), repeated.tell())", in_function=in_function
                )
                bits, (*counts, extra), printed = outcome(source)
                plain_bits, (*plain_counts, _), plain_printed = outcome(source, "*")
                assert (bits, counts, printed) == (plain_bits, plain_counts, plain_printed), name
                assert repeats in (None, bool(extra)), name
                found[name] = bits
        return found

    assert on_ranks(1, work) * 2 == on_ranks(2, work)
