"""How a thread tells that the main one is blocked, and at what."""

import sys
import threading
import time

import pytest

from instep.guard.in_rank import blocking

pytestmark = pytest.mark.quick

WAITS = [
    "x.item()",
    "x.to(1, 2, other=abs(3))",
    "x.cpu().real",
    "float(x)",
    "1 if x else 2",
    "not x",
    "x.synchronize()",
]
OTHERS = ["x.sleep()", "x.sleep(y.item())", "x.sleep(y.item() if y else y.item())", "x + 1", "x[0]", "abs(x)"]


@pytest.mark.parametrize("expression", WAITS + OTHERS)
def test_an_instruction_that_can_wait_for_the_device_is_recognised(expression):
    answers = []

    def look(*args, **kwargs):
        answers.append(blocking.can_wait_for_device(sys._getframe(1)))
        return 1.0 if "float" in expression else True

    names = "item to cpu synchronize sleep __float__ __bool__ __add__ __getitem__ __abs__"
    other = type("Other", (), {"item": lambda self: 1})
    eval(expression, {"x": type("Value", (), dict.fromkeys(names.split(), look))(), "y": other()})
    assert answers == [expression in WAITS]


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="needs the main thread")
@pytest.mark.parametrize("runs_python", [False, True])
def test_a_loop_over_one_call_is_not_a_stall(monkeypatch, runs_python):
    monkeypatch.setattr(blocking, "STALL_SECONDS", 0.0)
    detector, answers, done = blocking.StallDetector(), [], threading.Lock()
    turns = []

    def look():
        for _ in range(3):
            seen = len(turns)
            time.sleep(0.05)
            while runs_python and len(turns) < seen + 2:
                time.sleep(0.01)
            answers.append(detector.is_stalled())
        done.release()

    done.acquire()
    threading.Thread(target=look).start()
    while not done.acquire(timeout=0.001 if runs_python else -1):
        turns.append(None)
    assert answers[-1] != runs_python
