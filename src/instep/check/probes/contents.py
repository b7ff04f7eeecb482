"""Digests of samples, batches and outputs: any nest of tensors, arrays and plain values."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64, xxh3_64_intdigest

from instep.check.probes import journal
from instep.instrument import digest

_DEEPEST = 6
_PLAIN = (str, bytes, int, float, bool, np.generic)


def leaves(nest: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(nest, (torch.Tensor, np.ndarray, *_PLAIN)) or hasattr(type(nest), "__array_interface__"):
        yield nest
    elif depth < _DEEPEST:
        for part in _parts(nest):
            yield from leaves(part, depth + 1)


def _parts(nest: Any) -> Any:
    if isinstance(nest, Mapping):
        # Libraries fill dictionaries in set order.
        return [nest[key] for key in sorted(nest, key=str)]
    if isinstance(nest, list | tuple):
        return nest
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        return [getattr(nest, field.name, None) for field in dataclasses.fields(nest)]
    fields = getattr(nest, "__dict__", {}).values()
    return [value for value in fields if isinstance(value, torch.Tensor | np.ndarray | Mapping)]


def tensors(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, torch.Tensor)]


def leading_size(nest: Any) -> int:
    return next((len(leaf) for leaf in leaves(nest) if getattr(leaf, "ndim", 0) and not _is_nested(leaf)), 1)


def bytes_of(nest: Any) -> int:
    """Of its dense tensors and arrays."""
    arrays = (each for each in leaves(nest) if isinstance(each, np.ndarray) or type(each) is torch.Tensor)
    return sum(each.nbytes for each in arrays if isinstance(each, np.ndarray) or _is_dense(each))


def digest_of(nest: Any) -> int:
    return _digest_of(nest) or 0


@journal.guarded
def _digest_of(nest: Any) -> int:
    total = xxh3_64()
    for leaf in leaves(nest):
        if isinstance(leaf, torch.Tensor):
            total.update(repr([int(digest.digest(part)) for part in dense_parts(leaf)]).encode())
        elif isinstance(leaf, _PLAIN):
            total.update(ascii(leaf).encode())
        elif (array := np.asarray(leaf)).dtype.kind != "O":
            total.update(array.tobytes())
        else:
            total.update(repr([digest_of(item) for item in array.flat]).encode())
    return total.intdigest() & digest.MASK


def rows_of(inputs: list[torch.Tensor], most: int) -> list[int]:
    """A digest for each row of the tensors that have as many rows as the first."""
    columns = [each for each in inputs if _has_rows(each)]
    columns = [each.detach().contiguous() for each in columns if len(each) == len(columns[0])]
    rows = range(min(len(columns[0]), most) if columns else 0)
    widths = [(each, each.numel() // len(each)) for each in columns]
    cells = ([int(digest.digest(each, row * width, (row + 1) * width)) for each, width in widths] for row in rows)
    return [xxh3_64_intdigest(repr(row).encode()) & digest.MASK for row in cells]


def is_rich(sample: Any) -> bool:
    """Whether it holds measurements, so that another is not equal to it by chance."""
    arrays = (each for each in leaves(sample) if isinstance(each, torch.Tensor | np.ndarray))
    return any(len({*filter(_is_fraction, each.reshape(-1)[:4096].tolist())}) >= 4 for each in arrays)


def _is_fraction(value: Any) -> bool:
    return isinstance(value, float) and not value.is_integer()


def first_rows(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [each.detach()[0] for each in inputs if _has_rows(each)]


def _has_rows(each: torch.Tensor) -> bool:
    return type(each) is torch.Tensor and _is_dense(each) and bool(each.ndim and each.numel())


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that hold a tensor's values on this rank."""
    if hasattr(tensor, "to_local"):
        tensor = tensor.detach().to_local()  # type: ignore[attr-defined]
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for each in inner if isinstance(each, torch.Tensor) for part in dense_parts(each)]
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return []
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_sparse:
        return [tensor.detach().coalesce().values()]
    if not _is_dense(tensor):
        return [tensor.detach().to_dense()]
    # FSDP frees a parameter's memory and keeps its shape.
    return [tensor] if tensor.untyped_storage().nbytes() else []


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta


def _is_nested(leaf: Any) -> bool:
    return getattr(leaf, "is_nested", False)
