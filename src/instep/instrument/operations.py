"""Follows the calls of torch that compute a tensor, and which results each of them used."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from instep.instrument import fake_device, sketches
from instep.instrument.tensors import array_of
from instep.torch_compat import modes, observing

GATHERS = {"all_gather", "all_gather_into_tensor", "all_gather_single", "gather"}
COLLECTIVES = GATHERS | {"all_reduce", "reduce", "broadcast", "reduce_scatter_tensor", "all_to_all_single"}

_BUCKETS = 32
_MOST_RESULTS = 4  # of one call whose values are read
_MOST_OPS = 200_000
UNWRITTEN = ("empty", "new_empty")
_CHANGE_NOTHING = {"requires_grad_", "share_memory_", "detach_", "rename_"}


class Operation(NamedTuple):
    name: str
    slot: int  # among the results of its call
    tensor: torch.Tensor | None  # None if its values are not there to read
    inputs: list[int]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class OperationTracer(TorchFunctionMode):
    """Tells `listener` of each result, and numbers them from zero. A view belongs to the result that it views."""

    def __init__(self, listener: Callable[[Operation], None], is_wanted: Callable[[], bool] = lambda: True) -> None:
        super().__init__()
        self._listener, self._is_wanted = listener, is_wanted
        self._makers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self.count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if self.count < _MOST_OPS and self._is_wanted():
            self._see(function, args, kwargs, result)
        return result

    @staticmethod
    def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
        return fake_device.storage_of(tensor)

    def maker_of(self, tensor: torch.Tensor) -> int | None:
        storage = self.storage_of(tensor)
        return None if storage is None else self._makers.get(storage)

    def add(self, result: Operation, tensors: list[torch.Tensor]) -> None:
        for storage in map(self.storage_of, tensors):
            if storage is not None:
                self._makers[storage] = self.count
        self.count += 1
        self._listener(result)

    def _see(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = getattr(function, "__name__", "")
        is_collective = name in COLLECTIVES and "distributed" in (getattr(function, "__module__", None) or "")
        in_place = is_collective or is_in_place(name)
        outputs = fake_device.tensors_in(args[:1] if in_place and (is_collective or result is None) else [result], {})
        if not outputs or name in _CHANGE_NOTHING or name == "__get__":
            return
        given = fake_device.tensors_in(args, kwargs)
        if name.startswith("new_") or name.endswith("_like"):
            given = []
        inputs = list(dict.fromkeys(maker for each in given if (maker := self.maker_of(each)) is not None))
        if is_collective:
            facts = {"carried": any(each.requires_grad for each in given)}
            return self.add(Operation(f"dist.{name}", 0, None, inputs, (), facts), outputs)
        viewed = [] if in_place or "out" in kwargs else [self.storage_of(each) for each in given]
        fresh = [each for each in outputs if not any(self.storage_of(each) is storage for storage in viewed)]
        for index, tensor in enumerate(fresh[:_MOST_RESULTS]):
            readable = is_readable(tensor) and not name.startswith(UNWRITTEN)
            owned = fresh[index:] if index == _MOST_RESULTS - 1 else [tensor]
            self.add(Operation(name, index, tensor if readable else None, inputs, args, kwargs), owned)


def summarise(tensor: torch.Tensor | None, samples: int) -> tuple[bytes, bytes]:
    """A sketch of the values, and a sample of them if they are floating-point numbers."""
    if tensor is None:
        return b"", b""
    array = array_of(tensor)
    sample = sketches.sample(array, samples).tobytes() if array.dtype.kind in "fc" else b""
    return sketches.sketch(array, _BUCKETS).tobytes() or bytes(8), sample


def is_in_place(name: str) -> bool:
    return name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))


def is_readable(tensor: torch.Tensor) -> bool:
    with modes.without_modes():
        odd = observing.is_wrapper(type(tensor)) or tensor.is_meta or tensor.is_nested or tensor.is_quantized
        return not odd and fake_device.storage_of(tensor) is not None
