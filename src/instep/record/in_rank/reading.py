"""Turns tensors, containers of them and generators into the parts of a fingerprint.

The caller holds `without_overrides`, so that the job's own modes never see the reading.
"""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64, xxh3_64_intdigest

from instep.library import generator_state, nested
from instep.torch_compat import observing
from instep.torch_compat.digest import MASK, digest, digest_memory

_UNREADABLE = "unreadable"
_LARGEST_EXPANDED = 1 << 24  # elements; a larger tensor that was expanded is read without its repeats
_LARGEST_OPERAND = 1 << 30  # bytes on the host; a larger one is a data set or a table, perhaps mapped from a disk
_ARRAY_PIECE = 1 << 20  # elements
_OTHER_ACCELERATORS = {"xpu", "mps"}
_PLAIN = {torch.Tensor, torch.nn.Parameter}
_WITHOUT_VALUES = {torch.dtype, torch.device, torch.layout, torch.memory_format}
_STRIDED = torch.strided
_HAS_CUDA = torch.backends.cuda.is_built()
_is_wrapper = cache(observing.is_wrapper)


class OnDevice:
    """A digest that a device is computing."""

    __slots__ = "scalar", "stream"
    exists = False  # in this process; if not, no event needs to be searched for one

    def __init__(self, scalar: torch.Tensor) -> None:
        self.scalar, self.stream = scalar, torch.accelerator.current_stream(scalar.device)
        OnDevice.exists = True


class Reading:
    """What was found in some values.

    `operands` are read in the order of their memory, since transposing them would cost more than the operation.
    Nothing has written to the first tensor of `unchanged` since that reading, so it is not read again.
    """

    __slots__ = "_of_first", "_unchanged", "constants", "first", "operands", "parts", "sharded", "storages", "unread"

    def __init__(self, value: Any = None, operands: bool = False, unchanged: "Reading | None" = None) -> None:
        self.parts: list[Any] = []  # of arrays
        self.constants: list[Any] = []  # numbers and text
        self.storages: list[Any] = []  # their addresses
        self.first: torch.Tensor | None = None  # the first tensor that could be read
        self.unread = self.sharded = False
        self.operands = operands
        self._of_first: tuple[Any, torch.Size, Any] | None = None  # its digest, shape and storage, if it is plain
        self._unchanged = unchanged
        if type(value) in _PLAIN:
            self._tensor(value)
        elif type(value) is tuple and len(value) == 1 and type(value[0]) in _PLAIN:  # most modules' arguments
            self._tensor(value[0])
        else:
            self._read_all(value if type(value) is tuple else (value,), 0)
        self._unchanged = None

    @classmethod
    def joined(cls, readings: Iterable["Reading"]) -> "Reading":
        whole = cls()
        for each in readings:
            whole.parts += each.parts
            whole.constants += each.constants
            whole.storages += each.storages
            whole.unread |= each.unread
            whole.first = each.first if whole.first is None else whole.first
        return whole

    @classmethod
    def of_nothing(cls) -> "Reading":
        """For a value that cannot be read."""
        found = cls()
        found._mark_unreadable()
        return found

    def by_storage(self) -> Iterable[tuple[int, list[Any]]]:
        """Each tensor's storage and parts."""
        ends = [index + 1 for index, part in enumerate(self.parts) if type(part) is torch.Size]
        return zip(self.storages, (self.parts[end - 2 : end] for end in ends), strict=True)

    def _read_all(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            kind = type(value)
            if kind in _PLAIN:
                self._tensor(value)
            elif kind is float or kind is bool:
                self.constants.append(value)
            elif kind is int:
                self.constants.append(value & MASK)
            elif value is None:
                continue
            elif kind is str:
                self.constants.append(value if value.isascii() else ascii(value))
            elif kind in _WITHOUT_VALUES:
                continue
            elif isinstance(value, torch.Tensor):
                self._tensor(value)
            elif depth < nested.MAX_DEPTH:
                self._read_all(value if kind is list or kind is tuple else _items(value, self.parts), depth + 1)

    def _tensor(self, tensor: torch.Tensor) -> None:
        earlier = self if tensor is self.first else self._unchanged
        if earlier and tensor is earlier.first and (known := earlier._of_first):
            self.parts += known[:2]
            self.storages.append(known[2])
            if self.first is None:
                self.first, self._of_first = tensor, known
            return
        try:
            plain = type(tensor) in _PLAIN or not _is_wrapper(type(tensor))
            if not plain or tensor.layout is not _STRIDED or tensor.is_quantized:
                self._wrapped(tensor)
                return
            shape, address, size = tensor.shape, tensor.data_ptr(), tensor.nbytes
            storage = address - offset * tensor.itemsize if (offset := tensor.storage_offset()) else address
            if not size:
                found: Any = 0
            # FSDP frees storage under tensors that keep their shape. Reading one would crash the process.
            elif not storage or (size > _LARGEST_OPERAND and self.operands and tensor.is_cpu):
                return self._mark_unreadable()
            elif tensor.is_cpu and tensor.is_contiguous():
                found = digest_memory(address, size)
            elif self.operands and tensor.is_cpu and (order := _dense_order(shape, tensor.stride())):
                self.constants.append(order)
                found = digest_memory(address, size)
            elif tensor.is_cpu or tensor.is_cuda or tensor.device.type in _OTHER_ACCELERATORS:
                with observing.no_dispatch_hooks():
                    found = digest(self._compact(tensor.detach()))
                if not isinstance(found, int):
                    found = OnDevice(found)
            else:
                return self._mark_unreadable()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError):  # no storage or no single shape: under torch.func, nested, not materialised
            return self._wrapped(tensor) if observing.is_transformed(tensor) else self._mark_unreadable()
        self.parts += found, shape
        self.storages.append(storage)
        if self.first is None:
            self.first, self._of_first = tensor, None if self.operands else (found, shape, storage)

    def _wrapped(self, tensor: torch.Tensor) -> None:
        with observing.no_dispatch_hooks():
            inner = observing.parts_of(tensor)
        first = self.first
        self._read_all(inner, 0)
        if not inner:
            self._mark_unreadable()
        elif first is None and not tensor.is_nested:
            self.first, self._of_first = tensor, None
            self.sharded = hasattr(tensor, "placements") and inner[0].shape != tensor.shape

    def _mark_unreadable(self) -> None:
        self.parts.append(_UNREADABLE)
        self.unread = True

    def _compact(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_contiguous():
            return tensor
        strides = tensor.stride()
        if tensor.numel() > _LARGEST_EXPANDED:  # it may be far larger than memory
            tensor = tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]
        if not self.operands:
            return tensor
        self.constants.append(order := _order(strides))
        return tensor.permute(order)


def _order(strides: tuple[int, ...]) -> list[int]:
    return sorted(range(len(strides)), key=strides.__getitem__, reverse=True)


@lru_cache(maxsize=4096)
def _dense_order(shape: torch.Size, strides: tuple[int, ...]) -> list[int] | None:
    """The order of the dimensions in memory, if the elements fill it without gaps, as a transposed matrix's do."""
    order, filled = _order(strides), 1
    for dimension in reversed(order):
        if shape[dimension] != 1 and strides[dimension] != filled:
            return None
        filled *= shape[dimension]
    return order


def quick_digest(tensor: torch.Tensor, unless: set[int]) -> int:
    """What a `Reading` finds in an ordinary tensor on the host, at half the cost. 0 for others, and these storages."""
    try:
        if type(tensor) in _PLAIN and tensor.is_cpu and tensor.is_contiguous() and not tensor.is_nested:
            address, size = tensor.data_ptr(), tensor.nbytes
            storage = address - offset * tensor.itemsize if (offset := tensor.storage_offset()) else address
            if storage and storage not in unless:
                return digest_memory(address, size)
    except RuntimeError:
        pass
    return 0


def storage_of(tensor: Any) -> int:
    """Its address, or 0."""
    if type(tensor) not in _PLAIN or tensor.layout is not _STRIDED:
        return 0
    try:
        return tensor.data_ptr() - tensor.storage_offset() * tensor.itemsize
    except RuntimeError:
        return 0


def storages_in(value: Any) -> list[int]:
    """Of a tensor or of nested lists of them, without reading any."""
    if isinstance(value, list | tuple):
        return [storage for each in value for storage in storages_in(each)]
    return [storage] if (storage := storage_of(value)) else []


def torch_state() -> int:
    state = generator_state.digest(torch.default_generator)
    if _HAS_CUDA and torch.cuda.is_initialized():
        state ^= generator_state.digest(torch.cuda.default_generators[torch.cuda.current_device()])
    return state


def global_states() -> dict[str, int]:
    states = {"torch": torch_state(), "Python": generator_state.digest(generator_state.GLOBAL_PYTHON)}
    if "numpy.random" in sys.modules:
        states["numpy"] = generator_state.digest(generator_state.global_numpy())
    return states


def _items(value: Any, parts: list[Any]) -> Iterable[Any]:
    if type(value) is dict:  # a call's keywords, in the order of `sorted_children`
        return map(value.__getitem__, sorted(value, key=str))
    if isinstance(value, np.ndarray | np.generic):
        if not value.dtype.hasobject:
            parts += _array_digest(np.asarray(value)), value.shape
        return ()
    if is_dataclass(value) and not isinstance(value, Mapping):  # with what `__post_init__` has added
        return getattr(value, "__dict__", {}).values()
    return [child for _, child in nested.sorted_children(value) or ()]


def _array_digest(array: np.ndarray) -> int:
    """A large one is not copied as a whole."""
    if array.size <= _ARRAY_PIECE:
        return xxh3_64_intdigest(array.tobytes())
    total, flat = xxh3_64(), array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, _ARRAY_PIECE):
        total.update(flat[start : start + _ARRAY_PIECE].tobytes())
    return total.intdigest()
