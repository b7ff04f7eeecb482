"""The one place that sees every random draw: torch's, numpy's and the standard library's."""

import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from instep.instrument.probe import Handle, Probe
from instep.torch_compat import kernels, patch

Library = Literal["torch", "numpy", "random"]
Hook = Callable[["DrawCall", Callable[[], Any]], Any]

_NOT_DRAWS = {"seed", "get_state", "set_state", "getstate", "setstate", "spawn", "bit_generator", "VERSION"}
_RANDOM_DRAWS = [name for name in random.__all__ if name.islower() and name not in _NOT_DRAWS]

GLOBAL_NUMPY = np.random.rand.__self__  # type: ignore[attr-defined]
GLOBAL_RANDOM = random.seed.__self__  # type: ignore[attr-defined]

# Calls from these instructions are passed straight on. This is for hot loops that nobody needs to see.
muted: set[tuple[Any, int]] = set()
# Each is given a numpy generator that was just made.
on_generator: list[Callable[[Any], None]] = []

_hooks: list[Hook] = []


class _DrawingThread(threading.local):
    drawing = False


_thread = _DrawingThread()


@dataclass(slots=True)
class DrawCall:
    library: Library
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    owner: Any = None  # the generator, except for torch
    caller: tuple[Any, int] | None = None  # code and instruction, except for torch


def intercept(hook: Hook, outermost: bool = False) -> Handle:
    """Run `hook(call, proceed)` in place of each outermost draw. Later hooks are further in, unless `outermost`."""
    _hooks.insert(0 if outermost else len(_hooks), hook)
    return Handle(lambda: _hooks.remove(hook))


def only(hook: Hook) -> None:
    """Put this hook in the place of all others, in a process whose draws are not the script's."""
    _hooks[:] = [hook]
    muted.clear()


@contextmanager
def unobserved() -> Iterator[None]:
    """For draws that are instep's own."""
    before, _thread.drawing = _thread.drawing, True
    try:
        yield
    finally:
        _thread.drawing = before


class DrawProbe(Probe):
    def install(self) -> None:
        self.keep(Handle(kernels.intercept(kernels.RANDOM + kernels.FUSED_RANDOM, _torch_draw)))
        self._watch_random()
        self._watch_numpy()

    def _watch_random(self) -> None:
        for name in _RANDOM_DRAWS:
            # The other draws call `getrandbits` for each element, and would be slowed most by a wrapper on it.
            watched = _watched("random", getattr(random.Random, name))
            if name != "getrandbits":
                self.replace(random.Random, name, watched)
            self.replace(random, name, watched.__get__(GLOBAL_RANDOM))

    def _watch_numpy(self) -> None:
        legacy = _watched_class(np.random.RandomState)
        for name in np.random.__all__:
            if name in vars(legacy):
                self.replace(np.random, name, _as_function(name, vars(legacy)[name]))
        modern = _watched_class(np.random.Generator)
        self.replace(np.random, "RandomState", legacy)
        self.replace(np.random, "Generator", modern)

        def default_rng(original: Callable[..., Any], seed: Any = None) -> Any:
            made = original(seed)
            return made if made is seed else modern(made.bit_generator)

        self.wrap(np.random, "default_rng", default_rng)


def _draw(call: DrawCall, proceed: Callable[[], Any]) -> Any:
    for hook in reversed(_hooks):
        proceed = functools.partial(hook, call, proceed)
    _thread.drawing = True
    try:
        return proceed()
    except BaseException as error:
        patch.hide_own_frames(error)
        raise
    finally:
        _thread.drawing = False


def _torch_draw(name: str, kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _thread.drawing or (name in kernels.FUSED_RANDOM and not kernels.drops_out(args, kwargs)):
        return kernel(*args, **kwargs)
    return _draw(DrawCall("torch", name.partition(".")[0], args, kwargs), lambda: kernel(*args, **kwargs))


def _watched(library: Library, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def watched(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.drawing:
            return method(owner, *args, **kwargs)
        frame = sys._getframe(1)
        caller = frame.f_code, frame.f_lasti
        if caller in muted:
            return method(owner, *args, **kwargs)
        call = DrawCall(library, method.__name__, args, kwargs, owner, caller)
        return _draw(call, lambda: method(owner, *args, **kwargs))

    return watched


def _as_function(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    function: Any = functools.partial(method, GLOBAL_NUMPY)  # a partial adds no frame
    function.__name__, function.__self__ = name, GLOBAL_NUMPY
    return function


def _watched_class(stock: Any) -> Any:
    """numpy's classes cannot be changed, so scripts get a subclass that passes for the class itself."""

    class Meta(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, stock) if cls is watched else super().__instancecheck__(value)

    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        stock.__init__(self, *args, **kwargs)
        for listener in on_generator:
            listener(self)

    def reduce(self: Any) -> Any:
        plain = stock.__reduce__(self)
        return _restore, (stock.__name__, plain), vars(self)

    names = [name for name in dir(stock) if not name.startswith("_") and name not in _NOT_DRAWS]
    members: dict[str, Any] = {name: _watched("numpy", getattr(stock, name)) for name in names}
    members |= {"__init__": construct, "__reduce__": reduce, "__setstate__": _adopt, "__module__": "numpy.random"}
    watched = Meta(stock.__name__, (stock,), members)
    return watched


def _restore(name: str, recipe: tuple[Any, ...]) -> Any:
    """A copy, as a spawned worker gets, stays watched."""
    make, arguments, *state = recipe
    plain = make(*arguments)
    if state and state[0] is not None:
        plain.__setstate__(state[0])
    if name == "Generator":
        return np.random.Generator(plain.bit_generator)
    copy = np.random.RandomState(plain._bit_generator)
    copy.set_state(plain.get_state(legacy=False))
    return copy


def _adopt(generator: Any, fields: dict[str, Any]) -> None:
    vars(generator).update(fields)
