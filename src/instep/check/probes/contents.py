"""Digests of samples, batches and outputs: any nested container of tensors, arrays and plain values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64, xxh3_64_intdigest

from instep.check.probes import journal
from instep.instrument.tensors import dense_parts, is_dense
from instep.library import nested
from instep.torch_compat import digest

_MOST_VALUES_READ = 4096  # of a tensor, to tell whether it holds measurements
_FEWEST_FRACTIONS = 4  # different ones; labels, masks and counts have fewer
_PLAIN = (str, bytes, int, float, bool, np.generic)


def leaves(batch: Any) -> Iterator[Any]:
    return (leaf for leaf in nested.leaves(batch, nested.batch_children) if leaf is not None)


def tensors(batch: Any) -> list[torch.Tensor]:
    return nested.tensors(batch, nested.batch_children)


def leading_size(batch: Any) -> int:
    return next((len(leaf) for leaf in leaves(batch) if getattr(leaf, "ndim", 0) and not _is_nested(leaf)), 1)


def bytes_of(batch: Any) -> int:
    """Of its dense tensors and arrays."""
    arrays = (each for each in leaves(batch) if isinstance(each, np.ndarray) or type(each) is torch.Tensor)
    return sum(each.nbytes for each in arrays if isinstance(each, np.ndarray) or is_dense(each))


def digest_of(batch: Any) -> int:
    return _digest_of(batch) or 0


@journal.shielded
def _digest_of(batch: Any) -> int:
    total = xxh3_64()
    for leaf in leaves(batch):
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
    columns = [each for each in inputs if has_rows(each)]
    columns = [each.detach().contiguous() for each in columns if len(each) == len(columns[0])]
    rows = range(min(len(columns[0]), most) if columns else 0)
    widths = [(each, each.numel() // len(each)) for each in columns]
    cells = ([int(digest.digest(each, row * width, (row + 1) * width)) for each, width in widths] for row in rows)
    return [xxh3_64_intdigest(repr(row).encode()) & digest.MASK for row in cells]


def is_rich(sample: Any) -> bool:
    """Whether it holds measurements, so that another is not equal to it by chance."""
    arrays = (each for each in leaves(sample) if isinstance(each, torch.Tensor | np.ndarray))
    values = (each.reshape(-1)[:_MOST_VALUES_READ].tolist() for each in arrays)
    return any(len({*filter(_is_fraction, each)}) >= _FEWEST_FRACTIONS for each in values)


def _is_fraction(value: Any) -> bool:
    return isinstance(value, float) and not value.is_integer()


def first_rows(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [each.detach()[0] for each in inputs if has_rows(each)]


def has_rows(each: torch.Tensor) -> bool:
    return type(each) is torch.Tensor and is_dense(each) and bool(each.ndim and each.numel())


def _is_nested(leaf: Any) -> bool:
    return getattr(leaf, "is_nested", False)
