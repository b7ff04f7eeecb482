"""Counts finished optimizer steps, and tells probes of each.

An optimizer that steps another one inside its own step (ZeRO, Lookahead, a subclass) counts once.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from instep.instrument.probe import Handle
from instep.torch_compat import dynamo

Listener = Callable[[Optimizer], None]

finished = 0
_before: list[Listener] = []
_after: list[Listener] = []
_torch_hooks: list[RemovableHandle] = []
_subscriptions: set[object] = set()


def listen(before: Listener | None = None, after: Listener | None = None) -> Handle:
    """Steps are counted while someone listens. `after` runs while `finished` still leaves that step out.

    Listeners must not raise.
    """
    _before.extend(filter(None, [before]))
    _after.extend(filter(None, [after]))
    if not _subscriptions:
        _torch_hooks[:] = register_optimizer_step_pre_hook(_on_begin), register_optimizer_step_post_hook(_on_end)

    def remove() -> None:
        for listeners, listener in ((_before, before), (_after, after)):
            if listener:
                listeners.remove(listener)
        _subscriptions.remove(remove)
        while _torch_hooks and not _subscriptions:
            _torch_hooks.pop().remove()

    _subscriptions.add(remove)
    return Handle(remove)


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
