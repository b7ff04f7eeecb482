"""Runs a program in float64, whatever precision it asks for."""

from collections.abc import Callable
from typing import Any

import torch

from instep.torch_compat import modes

WIDER = dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float64) | {
    torch.complex64: torch.complex128
}

_aten = torch.ops.aten
# These give other values in float64 from the same generator state, so they draw in float32.
_MAKES_NOISE = {_aten.rand, _aten.randn, _aten.rand_like, _aten.randn_like}
_FILLS_WITH_NOISE = {_aten.normal_, _aten.uniform_, _aten.exponential_}


class Float64(modes.DispatchMode):
    """Widens every dtype argument and input. `on_narrow()` hears when a result is still rounded to fewer bits.

    The default dtype must be float64 too: it decides what a division of integers gives.
    """

    def __init__(self, on_narrow: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._on_narrow = on_narrow

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is _aten.lift_fresh.default:
            with modes.without_overrides():  # `torch.FloatTensor(...)` comes here with those modes still on
                return _widen(args[0])
        if op is _aten.view.dtype and args[0].dtype == WIDER.get(args[1]):
            return op(args[0], args[0].dtype)
        is_view, written, random = modes.effects(op)
        # An empty tensor is how an unpickled one begins, and it must keep the type of the bytes that it is given.
        if is_view or op.namespace != "aten" or (op is _aten.empty.memory_format and list(args[0]) == [0]):
            return op(*args, **kwargs)
        if random and (noise := _noise(op, args, kwargs)) is not None:
            return noise
        if written and isinstance(args[0], torch.Tensor) and args[0].dtype in WIDER and args[0].numel():
            self._on_narrow()
        args = [each if index in written else _widen(each) for index, each in enumerate(args)]
        return op(*args, **{name: each if name in written else _widen(each) for name, each in kwargs.items()})


def _widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(WIDER[value.dtype]) if value.dtype in WIDER else value
    if type(value) is torch.dtype:
        return WIDER.get(value, value)
    if type(value) is list and value and not isinstance(value[0], int):
        return [_widen(each) for each in value]
    return value


def _noise(op: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
    if op.overloadpacket in _FILLS_WITH_NOISE and type(args[0]) in (torch.Tensor, torch.nn.Parameter):
        if args[0].dtype == torch.float64:
            return args[0].copy_(op(torch.empty_like(args[0], dtype=torch.float32), *args[1:], **kwargs))
    elif op.overloadpacket in _MAKES_NOISE and "out" not in kwargs:
        dtype = kwargs.get("dtype") or (args[0].dtype if isinstance(args[0], torch.Tensor) else torch.float32)
        if dtype.is_floating_point:
            return op(*args, **kwargs | {"dtype": torch.float32}).double()
    return None
