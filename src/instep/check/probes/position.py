"""Where in its training a process is: in a forward or backward pass, in a sampler, or loading a batch."""

import os
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from instep.check.events import BatchKey
from instep.check.probes.listeners import Listener, Listeners
from instep.instrument import hooks, user_code
from instep.instrument.probe import Handle, Probe
from instep.report.places import Place


class _ThreadPosition(threading.local):
    depth = 0  # of module calls
    sampling: BatchKey | None = None
    collating = False
    fetching: BatchKey | None = None


class _ProcessPosition:
    backwards = 0
    sampler_seconds = 0.0  # of CPU time
    in_backward = False
    losses: Any = None  # what the backward pass that is running began from
    # By a parameter's id, its gradient from `autograd.grad`, while `after_backward` is told.
    returned: Mapping[int, Any] = {}


thread, process = _ThreadPosition(), _ProcessPosition()
_listeners = Listeners("forward", "after_forward", "backward", "after_backward")


def listen(**listeners: Listener) -> Handle:
    """Hear of outermost calls only. Listeners must not raise.

    They are `forward(module, args, kwargs)`, `after_forward(module, output)`, `backward()` and `after_backward()`.
    """
    return _listeners.add(listeners)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def is_loading() -> bool:
    return thread.sampling is not None or thread.fetching is not None


def stack(most: int = 4) -> tuple[Place, ...]:
    """The user's frames, innermost first. A worker's are its own, and not those that it was forked with."""
    return user_code.user_stack(most=most, inherited=False)


def place() -> Place | None:
    return user_code.user_place(inherited=False)


class PositionProbe(Probe):
    """Keeps `thread` and `process` up to date, and tells the listeners. Removing it resets `process`."""

    def install(self) -> None:
        self.keep(hooks.on_module_call(_enter_module), hooks.on_backward(_enter_backward), Handle(vars(process).clear))


def _enter_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> hooks.After:
    is_inner = (
        thread.depth or process.in_backward or is_loading() or threading.current_thread() is not threading.main_thread()
    )
    if not is_inner:
        _listeners.tell("forward", module, args, kwargs)
    thread.depth += 1
    return _leave_module if is_inner else partial(_leave_outermost_module, module)


def _leave_module(output: Any) -> None:
    thread.depth -= 1


def _leave_outermost_module(module: torch.nn.Module, output: Any) -> None:
    thread.depth -= 1
    if output is not hooks.RAISED:
        _listeners.tell("after_forward", module, output)


def _enter_backward(call: hooks.BackwardCall) -> hooks.After | None:
    """An `autograd.grad` that keeps its graph, or that asks about data only, is a part of the forward pass."""
    is_for_weights = not call.keeps_graph and any(isinstance(each, torch.nn.Parameter) for each in call.inputs or ())
    if process.in_backward or not (call.accumulates or is_for_weights):  # the first is a checkpoint's
        return None
    process.losses = call.roots[0] if len(call.roots) == 1 else call.roots
    _listeners.tell("backward")
    process.in_backward = True
    return partial(_leave_backward, call)


def _leave_backward(call: hooks.BackwardCall, gradients: Any) -> None:
    process.in_backward, process.losses = False, None
    if gradients is not hooks.RAISED:
        process.backwards += 1
        process.returned = {} if call.accumulates else dict(zip(map(id, call.inputs), gradients, strict=False))
        _listeners.tell("after_backward")
        process.returned = {}
