"""Counts finished optimizer steps, and tells probes of each.

An optimizer that steps another one inside its own step (ZeRO, Lookahead, a subclass) counts once. So does a step
of DeepSpeed's engine, which calls its optimizer once for each group of parameters.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from instep.instrument.probe import Handle
from instep.torch_compat import dynamo, patch, zero

Listener = Callable[[Optimizer], None]

finished = 0
engine: Any = None  # DeepSpeed's, while it steps. Its optimizer then holds flat master weights, without gradients
caller: FrameType | None = None  # within a listener, a frame near the call of `step`, to look for the user's from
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
        _follow_deepspeed()

    def remove() -> None:
        for listeners, listener in ((_before, before), (_after, after)):
            if listener:
                listeners.remove(listener)
        _subscriptions.remove(remove)
        while _torch_hooks and not _subscriptions:
            _torch_hooks.pop().remove()

    _subscriptions.add(remove)
    return Handle(remove)


@functools.cache
def _follow_deepspeed() -> None:
    zero.when_imported(lambda kind: hasattr(kind, zero.STEP_SEAM) and patch.wrap(kind, zero.STEP_SEAM, _engine_step))


def _engine_step(original: Callable[..., Any], stepping: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A step that is skipped for an overflow begins and never finishes, like one that raises."""
    global engine, finished
    if not _subscriptions or not isinstance(stepping.basic_optimizer, Optimizer):
        return original(stepping, *args, **kwargs)
    engine = stepping
    try:
        _tell_of_engine(_before)
        result = original(stepping, *args, **kwargs)
        if stepping.was_step_applied():
            _tell_of_engine(_after)
            finished += 1
        return result
    finally:
        engine = None


def _tell_of_engine(listeners: list[Listener]) -> None:
    with zero.holding_master_weights(engine):
        _tell(listeners, engine.basic_optimizer, sys._getframe(1))


def _tell(listeners: list[Listener], optimizer: Optimizer, frame: FrameType) -> None:
    global caller
    caller = frame
    try:
        for listener in listeners:
            listener(optimizer)
    finally:
        caller = None


def _is_training_step(stepping: FrameType) -> bool:
    """Not one within another step, nor the one that DeepSpeed takes as it sets up."""
    if engine is not None or (not finished and zero.is_initializing_state(stepping)):
        return False
    # Read from the stack and not from a depth counter, which a step that raises would leave wrong.
    # Reading `f_code` is an audit event, and so is put off.
    namespace, frame = stepping.f_globals, stepping.f_back
    while frame and not (frame.f_globals is namespace and frame.f_code is stepping.f_code):
        frame = frame.f_back
    return frame is None


@dynamo.never_compile
def _on_begin(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not dynamo.is_tracing() and _before and _is_training_step(stepping := sys._getframe(1)):
        _tell(_before, optimizer, stepping)


@dynamo.never_compile
def _on_end(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    global finished
    if not dynamo.is_tracing() and _is_training_step(stepping := sys._getframe(1)):
        _tell(_after, optimizer, stepping)
        finished += 1
