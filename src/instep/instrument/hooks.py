"""Hooks on the calls that make up training. Optimizer steps have theirs in `steps`.

A function of torch's is patched only while someone listens to it, and once for all its listeners. They are told in the
order in which they subscribed, and never from compiled code. Neither torch.compile, tracebacks nor warnings see the
patch. Listeners must not raise: see `journal.shielded`.

A listener that is told before a call may return a function, which is then given the call's result, or `RAISED`.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import wrapt
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from instep.instrument.probe import Handle
from instep.torch_compat import autograd, dynamo, patch

if TYPE_CHECKING:
    from instep.torch_compat import c10d

After = Callable[[Any], object]
Listener = Callable[..., After | None]

RAISED: Any = object()  # in the place of the result of a call that raised


class BackwardCall(NamedTuple):
    roots: tuple[Any, ...]  # tensors or gradient edges
    inputs: tuple[Any, ...]  # those whose gradients were asked for; none stands for all leaves
    accumulates: bool  # into `.grad`; False for `autograd.grad`, whose result is the gradients of `inputs`
    keeps_graph: bool  # `retain_graph` or `create_graph`


def on_call(owner: Any, name: str, listener: Listener) -> Handle:
    """`listener` is given the arguments of each call of a function or method."""
    key = id(owner), name
    if key not in _patches:
        _patches[key] = _Patch(owner, name)
    return _patches[key].subscribe(listener)


def on_module_call(listener: Listener) -> Handle:
    """`listener(module, /, *args, **kwargs)`, also for inner modules. Global hooks would change what compiles."""
    return on_call(nn.Module, "__call__", listener)


def on_backward(listener: Callable[[BackwardCall], After | None]) -> Handle:
    """For `backward` and `autograd.grad`, also within another backward pass, as reentrant checkpointing calls them."""

    def before(*args: Any, **kwargs: Any) -> After | None:
        return listener(BackwardCall(*autograd.backward_arguments(*args, **kwargs)))

    return on_call(*autograd.BACKWARD_SEAM, before)


def on_made(kind: type, listener: Callable[[Any], object]) -> Handle:
    """`listener(instance)`, when `kind.__init__` has returned. That of a subclass may still be running."""

    def before(made: Any, /, *args: Any, **kwargs: Any) -> After:
        return lambda result: result is RAISED or listener(made)

    return on_call(kind, "__init__", before)


def on_import(name: str, listener: Callable[[ModuleType], object]) -> Handle:
    """`listener(module)`, now if it has been imported, and otherwise as soon as it is."""
    waiting = [listener]
    wrapt.register_post_import_hook(lambda module: [each(module) for each in waiting], name)
    return Handle(waiting.clear)


def on_optimizer_made(listener: Callable[[Optimizer], object]) -> Handle:
    return on_made(Optimizer, listener)


def on_ddp_made(listener: Callable[[DistributedDataParallel], object]) -> Handle:
    return on_made(DistributedDataParallel, listener)


def on_collective(listener: "c10d.Observer") -> Handle:
    """`listener(operator, args, caller)`, also for functional collectives and those of C++. The result is a Work."""
    from instep.torch_compat import c10d  # torch may be built without it

    return Handle(c10d.intercept(listener))


def caller() -> FrameType | None:
    """Within a listener of `on_call`: the frame that made the call, which may be instep's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_qualname != "_Patch._wrapping.<locals>.call":
        frame = frame.f_back
    return frame and frame.f_back


class _Patch:
    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self.listeners: tuple[Listener, ...] = ()  # replaced and never changed, since other threads iterate over it
        self._wrapper = self._wrapping(getattr(owner, name))
        self._undo = patch.replace(owner, name, self._wrapper)

    def subscribe(self, listener: Listener) -> Handle:
        added = dynamo.never_compile(listener if hasattr(listener, "__code__") else _as_function(listener))
        self.listeners += (added,)
        return Handle(functools.partial(self._unsubscribe, added))

    def _unsubscribe(self, listener: Listener) -> None:
        at = self.listeners.index(listener)
        self.listeners = self.listeners[:at] + self.listeners[at + 1 :]
        # Under someone else's later patch this one has to stay, and passes calls on.
        if not self.listeners and vars(self._owner).get(self._name) is self._wrapper:
            self._undo()
            del _patches[id(self._owner), self._name]

    def _wrapping(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @dynamo.pass_through
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if dynamo.is_tracing():
                return original(*args, **kwargs)
            waiting: tuple[After, ...] = ()
            result = RAISED
            try:
                for listener in self.listeners:
                    if (after := listener(*args, **kwargs)) is not None:
                        waiting += (after,)
                result = original(*args, **kwargs)
                return result
            except BaseException as error:
                patch.hide_own_frames(error)
                raise
            finally:
                if waiting:
                    _tell(waiting, result)

        return call


_patches: dict[tuple[int, str], _Patch] = {}  # by the id of the owner, which the patch keeps alive


@dynamo.never_compile
def _tell(waiting: tuple[After, ...], result: Any) -> None:
    for after in waiting:
        after(result)


def _as_function(listener: Listener) -> Listener:
    """Only a function's own code can be marked as never to be compiled."""
    return lambda *args, **kwargs: listener(*args, **kwargs)
