"""Makes one process's value out of the values that several ranks had."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch


def shape_of(value: Any) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, list) else tuple(getattr(value, "shape", ()))


def batch_axis(shape: tuple[int, ...], parts: Sequence[Any]) -> int | None:
    """The axis along which the parts make up this shape. They may fall short along the others, which are padded."""
    shapes = [shape_of(part) for part in parts]
    if len(parts) < 2 or any(len(each) != len(shape) for each in shapes):
        return None
    extents = [[each[axis] for each in shapes] for axis in range(len(shape))]
    for axis, size in enumerate(shape):
        others = (max(extents[other]) == shape[other] for other in range(len(shape)) if other != axis)
        if size and sum(extents[axis]) == size and all(others):
            return axis
    return None


def is_ragged(parts: Sequence[Any], axis: int) -> bool:
    return len({shape[:axis] + shape[axis + 1 :] for shape in map(shape_of, parts)}) > 1


def join(parts: Sequence[Any], axis: int, padding: Any = None, interleaved: bool = False) -> Any:
    """Ragged parts are laid over `padding`, each at the start of its rows."""
    if interleaved:
        whole = join(parts, axis, padding)
        turns = np.concatenate([np.arange(shape_of(part)[axis]) for part in parts])
        order = np.argsort(turns, kind="stable")
        return [whole[index] for index in order] if isinstance(whole, list) else whole.take(order, axis)
    if isinstance(parts[0], list):
        return [each for part in parts for each in part]
    if not is_ragged(parts, axis):
        return np.concatenate(parts, axis)
    whole, start = np.array(padding), 0
    for part in parts:
        window = [slice(size) for size in part.shape]
        window[axis] = slice(start, start := start + part.shape[axis])
        whole[tuple(window)] = part
    return whole


def join_batches(batches: Sequence[Any]) -> Any:
    """For a dataset that gives whole batches. It raises if they do not fit together."""
    first = batches[0]
    if isinstance(first, torch.Tensor) and first.ndim:
        return torch.cat(list(batches))
    if isinstance(first, np.ndarray) and first.ndim:
        return np.concatenate(batches)
    if isinstance(first, Mapping):
        joined = {key: join_batches([batch[key] for batch in batches]) for key in first}
        return joined if isinstance(first, dict) else type(first)(joined)  # type: ignore[call-arg]
    if isinstance(first, list) and not any(isinstance(each, torch.Tensor | np.ndarray | Mapping) for each in first):
        return join(batches, 0)
    if isinstance(first, tuple | list):
        fields = [join_batches(column) for column in zip(*batches, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
    if all(each == first for each in batches):
        return first
    raise ValueError(f"a {type(first).__name__} in it differs between the ranks")
