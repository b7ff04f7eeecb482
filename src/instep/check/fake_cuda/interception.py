"""One TorchFunctionMode that sees every call of torch, in every thread and during backward."""

import threading
from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from instep.check.fake_cuda import precision
from instep.instrument.probe import Handle
from instep.torch_compat import autograd, cuda_seams, patch

CallHandler = Callable[[Any, str, tuple[Any, ...], dict[str, Any]], Any]  # function, its name, args, kwargs
Observer = Callable[[str, tuple[Any, ...], Any], None]  # a function's name, its args and its result

_observers: list[Observer] = []


class _InterceptingMode(TorchFunctionMode):
    def __init__(self, call: CallHandler) -> None:
        self._call = call

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # By name, since a probe may have wrapped the function.
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        if name in precision.widened:
            args, kwargs = precision.widen(name, args, kwargs)
        result = self._call(function, name, args, kwargs)
        for observer in _observers:
            observer(name, args, result)
        return result


def observe(observer: Observer) -> Handle:
    _observers.append(observer)
    return Handle(lambda: _observers.remove(observer))


def install(call: CallHandler) -> None:
    mode = _InterceptingMode(call)
    mode.__enter__()

    def within_mode(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if cuda_seams.is_active(mode):
            return function(*args, **kwargs)
        with mode:
            return function(*args, **kwargs)

    def start(original: Callable[..., None], thread: threading.Thread) -> None:
        run = thread.run
        thread.run = lambda: within_mode(run)  # type: ignore[method-assign]
        original(thread)

    # A mode belongs to its thread, and steps aside while it handles a call, which `Tensor.backward` is.
    patch.wrap(threading.Thread, "start", start)
    patch.wrap(*autograd.BACKWARD_SEAM, within_mode)
