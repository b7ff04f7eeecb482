"""Counts finished optimizer steps, and tells probes of each.

An optimizer that steps another one inside its own step (ZeRO, Lookahead, a subclass) counts once.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from instep.torch_compat import dynamo

Listener = Callable[[Optimizer], None]

finished = 0
_before: list[Listener] = []
_after: list[Listener] = []
_installed = False


def listen(before: Listener | None = None, after: Listener | None = None) -> None:
    """Start counting. `after` runs while `finished` still leaves that step out. Listeners must not raise."""
    global _installed
    _before.extend(filter(None, [before]))
    _after.extend(filter(None, [after]))
    if not _installed:
        _installed = True
        register_optimizer_step_pre_hook(_on_begin)
        register_optimizer_step_post_hook(_on_end)


def _is_outermost() -> bool:
    # Read from the stack and not from a depth counter, which a step that raises would leave wrong.
    stepping = sys._getframe(2)
    code, frame = stepping.f_code, stepping.f_back
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame is None


@dynamo.never_compile
def _on_begin(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not dynamo.is_tracing() and _before and _is_outermost():
        for listener in _before:
            listener(optimizer)


@dynamo.never_compile
def _on_end(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    global finished
    if not dynamo.is_tracing() and _is_outermost():
        for listener in _after:
            listener(optimizer)
        finished += 1
