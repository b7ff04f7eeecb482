"""What decides how much of a job runs: counts and evidence, and neither the clock nor the script's names."""

import ast
import builtins
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace

from instep.check import events
from instep.check.launch.crashes import Crash
from instep.check.launch.plan import Resumable
from instep.check.probes import position
from instep.check.probes.work import WorkCounter
from instep.check.shorten import hooks, intervals, limits, loops, rewriting

pytestmark = pytest.mark.quick


def taken(program, bounds=limits.LIGHT):
    """What a rewritten program appends to `seen`. It calls `step()` for an optimizer step."""
    steps, seen = mock.Mock(finished=0), []
    names = {"seen": seen, "step": lambda: setattr(steps, "finished", steps.finished + 1)}
    with mock.patch.object(loops, "steps", steps), mock.patch.object(intervals, "steps", steps):
        names["__builtins__"] = vars(builtins) | {rewriting.HOOK: hooks.ScriptHooks(bounds, False)}
        exec(compile(ast.fix_missing_locations(rewriting.rewrite(ast.parse(program), program)), "<>", "exec"), names)
    return seen


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("step()\nif n and n % 5000 == 0: seen.append(n)", [10]),
        ("step()\nif (n + 1) % 1000 == 0: seen.append(n)", [9]),
        ("step()\nif n and not n % 1000: seen.append(n)", [10]),
        ("step()\nif n % 1000: continue\nseen.append(n)", [0, 10]),
        ("step()\nif n % 2000 == 1999: seen.append(n)", [9]),
        ("step(); every = 500\nif n % every == every - 1: seen.append(n)", [9]),
        ("step()\nif n % 500 == 7: seen.append(n)", [7]),
        ("step()\nif '%d' % n and n == 10: seen.append(n % 500)", [10]),
        ("step(); step()\nif n and n % 1000 == 0: seen.append(n)", [10]),
        ("step()\nif n >= 10 and n % 1000 == 0: seen.append(n)", [10]),
        ("if (n + 1) % 4 == 0: step()\nif n and n % 1000 == 0: seen.append(n)", [10]),
        ("step()\nif n and n % 8 == 0: seen.append(n)", [8]),
        ("step(); batch_size = 10\nif batch_size % 64 == 0 and n < 8: seen.append(n)", []),
        ("step(); batch_size = 10\nif batch_size % 64 == 0: seen.append(n)", []),
        ("if (n + 1) % 32 == 0 or n == 11: step(); seen.append(n)", [11]),
        ("if n % 32 == 0: step(); seen.append(n)", [0]),
    ],
)
def test_a_rare_event_is_brought_forward_only_for_a_counter_of_iterations(body, expected):
    indented = "".join(f"\n    {line}" for line in body.splitlines())
    assert taken(f"for n in iter(range(12)):{indented}") == expected


@pytest.mark.parametrize("start", [0, 4, 7])
def test_resumable_limits_give_an_interval_the_same_ends_wherever_the_launch_begins(start):
    program = f"for n in range({start}, 40):\n step()\n if n % 500 == 0: seen.append(n)"
    bounds = replace(limits.LIGHT, resumable=Resumable(period=4, intervals={"<>:3:4": 4}))
    assert taken(program, bounds) == [n for n in range(0, 40, 4) if n >= start]


@pytest.mark.parametrize("bounds", [limits.LIGHT, limits.MEDIUM, limits.HEAVY])
def test_accumulation_is_left_alone_in_later_epochs(bounds):
    program = """
for epoch in iter(range(12)):
    for n in iter(range(12)):
        if (n + 1) % 32 == 0:
            seen.append(n)
    step()
"""
    assert taken(program, bounds) == []


def test_the_work_of_a_call_is_counted_from_its_shapes():
    def counted(name, *args):
        counter = WorkCounter()
        with torch.no_grad(), mock.patch.object(position.thread, "depth", 1):
            counter.count(name, args, getattr(F, name)(*args))
        return counter.total

    assert (
        counted("linear", torch.ones(5, 9), torch.ones(3, 9)) - counted("linear", torch.ones(5, 7), torch.ones(3, 7))
        == 30
    )
    image = torch.ones(2, 4, 6, 6)
    assert counted("conv2d", image, torch.ones(8, 4, 3, 3)) > counted("conv2d", image[:, :1], torch.ones(8, 1, 3, 3))
    assert counted("relu", image) == counted("relu", image[0]) > 0


def printed(error, line=3):
    return f'Traceback (most recent call last):\n  File "{Path("train.py").resolve()}", line {line}, in f\n{error}\n'


def test_a_crash_is_read_from_the_record_and_not_from_what_was_printed_later():
    crash = Crash(events.Crashed("Diverged: at 3\n", printed("Diverged: at 3")), printed("OSError: at exit", 9), 1)
    assert (crash.summary, crash.place) == ("crashed with Diverged: at 3", " at train.py:3")
    assert "OSError" not in crash.traceback


def test_a_crash_in_a_child_is_named_by_the_childs_error():
    error = f"ProcessRaisedException: \n\n-- Process 1 terminated:\n{printed('KeyError: 1', 7)}"
    crash = Crash(events.Crashed(error, printed(error)), "", 1)
    assert (crash.summary, crash.place) == ("crashed with KeyError: 1", " at train.py:7")


@pytest.mark.parametrize(
    ("output", "status", "summary"),
    [(printed("KeyError: 1"), 1, "crashed with KeyError: 1"), ("no data", 2, "exited with status 2")],
)
def test_a_crash_without_a_record_is_read_from_the_output(output, status, summary):
    crash = Crash(None, output, status)
    assert crash.summary == summary and crash.traceback == output.strip()
