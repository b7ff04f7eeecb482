"""Turns tensors, nests of them and generators into the parts of a fingerprint.

The caller holds `no_torch_function` and `no_dispatch_hooks`, so that the job's own modes never see the reading.
"""

import random
import sys
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from instep.probes.digest import MASK, digest
from instep.torch_internals import observing

UNREADABLE = "unreadable"
_DEEPEST = 6
_LARGEST_EXPANDED = 1 << 24
_ACCELERATORS = {"cuda", "xpu", "mps"}
_is_wrapper = cache(observing.is_wrapper)

streams: set[torch.Stream] = set()  # those on which digests have been computed


def read_tensor(tensor: torch.Tensor, parts: list[Any]) -> None:
    try:
        if _is_wrapper(type(tensor)) or tensor.layout is not torch.strided or tensor.is_quantized:
            inner = observing.parts_of(tensor)
            for each in inner:
                read_tensor(each, parts)
            parts += [] if inner else [UNREADABLE]
        # FSDP frees storage under tensors that keep their shape. Reading one would crash the process.
        elif tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize:
            parts.append(UNREADABLE if tensor.numel() else 0)
        elif tensor.is_cpu or _may_launch_on(tensor.device):
            parts += digest(tensor if tensor.is_contiguous() else _without_repeats(tensor)), tensor.shape
        else:
            parts.append(UNREADABLE)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):  # no storage or no single shape: under vmap, nested, not yet materialised
        parts.append(UNREADABLE)


def read_nest(value: Any, parts: list[Any], constants: list[Any], depth: int = 0) -> torch.Tensor | None:
    """Arrays go to `parts`, and numbers and text to `constants`. Returns the first tensor."""
    if isinstance(value, torch.Tensor):
        read_tensor(value, parts)
        return value
    first = None
    if type(value) in (float, bool, str):
        constants.append(value if type(value) is not str or value.isascii() else ascii(value))
    elif type(value) is int:
        constants.append(value & MASK)
    elif value is not None and depth < _DEEPEST:
        for item in value if type(value) in (tuple, list) else _items(value, parts):
            found = read_nest(item, parts, constants, depth + 1)
            first = found if first is None else first
    return first


def layout_text(dtype: torch.dtype, shape: torch.Size, device: torch.device) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)} on {device.type}"


def is_capturing() -> bool:
    """A kernel launched now would become part of the user's CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def state_of(generator: torch.Generator) -> int:
    """A CUDA generator's state is a seed and an offset on the host, so this never waits."""
    return digest(generator.get_state())  # type: ignore[return-value]


def torch_state() -> int:
    state = state_of(torch.default_generator)
    if torch.cuda.is_initialized():
        state ^= state_of(torch.cuda.default_generators[torch.cuda.current_device()])
    return state


def global_states() -> dict[str, int]:
    states = {"torch": torch_state(), "Python": hash(random.getstate()[1]) & MASK}
    if "numpy.random" in sys.modules:
        state: Any = np.random.get_state(legacy=False)["state"]
        states["numpy"] = xxh3_64_intdigest(state["key"], state["pos"]) if "pos" in state else 0
    return states


def _items(value: Any, parts: list[Any]) -> Iterable[Any]:
    if isinstance(value, np.ndarray | np.generic):
        if not value.dtype.hasobject:
            parts += xxh3_64_intdigest(value.tobytes()), value.shape
    elif isinstance(value, tuple | list):
        return value
    elif isinstance(value, Mapping):  # the order of keys may follow the hash seed, and means nothing
        return [value[key] for key in sorted(value, key=str)]
    elif is_dataclass(value):
        return getattr(value, "__dict__", {}).values()
    return ()


def _may_launch_on(device: torch.device) -> bool:
    if device.type in _ACCELERATORS:
        streams.add(torch.accelerator.current_stream(device))
    return device.type in _ACCELERATORS


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded tensor may be far larger than memory."""
    if tensor.numel() <= _LARGEST_EXPANDED:
        return tensor
    return tensor.detach()[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
