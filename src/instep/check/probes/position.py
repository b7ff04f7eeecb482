"""Where in its training a process is: in a forward or backward pass, in a sampler, or loading a batch.

`depth`, `fetching`, `collating` and `sampling` are the calling thread's.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from instep.check.events import BatchKey
from instep.instrument import user_code
from instep.report.places import Place
from instep.torch_compat import patch


class _Thread(threading.local):
    depth = 0
    sampling: BatchKey | None = None
    collating = False
    fetching: BatchKey | None = None


thread = _Thread()
backwards = 0
sampler_seconds = 0.0  # of CPU time
in_backward = False
losses: Any = None  # what the backward pass that is running began from
returned: dict[int, Any] = {}  # by a parameter's id, its gradient from `autograd.grad`, while `after_backward` is told

_listeners: dict[str, list[Callable[..., None]]] = {
    moment: [] for moment in ("forward", "after_forward", "backward", "after_backward")
}


def __getattr__(name: str) -> Any:
    return getattr(thread, name)


def install() -> None:
    patch.wrap(torch.nn.Module, "__call__", _call)
    patch.wrap(torch.autograd, "backward", _backward)
    patch.wrap(torch.autograd, "grad", _grad)


def listen(**listeners: Callable[..., None]) -> None:
    """Hear of outermost calls only. Listeners must not raise.

    They are `forward(module, args, kwargs)`, `after_forward(module, output)`, `backward()` and `after_backward()`.
    """
    for moment, listener in listeners.items():
        _listeners[moment].append(listener)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def is_loading() -> bool:
    return thread.sampling is not None or thread.fetching is not None


def stack(most: int = 4) -> tuple[Place, ...]:
    """The user's frames, innermost first."""
    return tuple(user_code.place_of(frame) for frame, _ in zip(_user_frames(), range(most), strict=False))


def place() -> Place | None:
    frame = next(_user_frames(), None)
    return frame and user_code.place_of(frame)


def _user_frames() -> Iterator[FrameType]:
    # A forked worker still has the frames of the rank that started it, and those say nothing of its own work.
    for frame in user_code.frames(sys._getframe(1)):
        code = frame.f_code
        if code.co_qualname == "BaseProcess._bootstrap":
            return
        if user_code.is_user_file(code.co_filename):
            yield frame


def _tell(moment: str, *args: Any) -> None:
    for listener in _listeners[moment]:
        listener(*args)


def _call(original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    outermost = not (thread.depth or in_backward or is_loading()) and threading.current_thread() is _main()
    if outermost:
        _tell("forward", module, args, kwargs)
    thread.depth += 1
    try:
        output = original(module, *args, **kwargs)
    finally:
        thread.depth -= 1
    if outermost:
        _tell("after_forward", module, output)
    return output


def _backward(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    _differentiate(partial(original, *args, **kwargs), args[0] if args else kwargs.get("tensors"), [])


def _grad(original: Callable[..., Any], /, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """A call that keeps its graph, or that asks about data only, is a part of the forward pass."""
    inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
    run = partial(original, outputs, inputs, *args, **kwargs)
    asked = inputs if isinstance(inputs, list | tuple) else [inputs]
    keeps_graph = any((*args[1:3], kwargs.get("retain_graph"), kwargs.get("create_graph")))
    if keeps_graph or not any(isinstance(each, torch.nn.Parameter) for each in asked):
        return run()
    return _differentiate(run, outputs, asked)


def _differentiate(run: Callable[[], Any], outputs: Any, asked: Sequence[Any]) -> Any:
    global backwards, in_backward, losses, returned
    if in_backward:  # a checkpoint's, or this one again by way of a torch function mode
        return run()
    losses = outputs
    _tell("backward")
    in_backward = True
    try:
        result = run()
    finally:
        in_backward, losses = False, None
    backwards += 1
    returned = dict(zip(map(id, asked), result or (), strict=False))
    _tell("after_backward")
    returned = {}
    return result


_main = threading.main_thread
