"""A digest of a data set, by which ranks, and a run and its resume, find out whether they hold the same one."""

from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from instep.exact.errors import SharedError
from instep.library import nested
from instep.library.fingerprint import fingerprint

SAMPLES = 16  # loaded once more for each epoch; a wrong vocabulary, split or order of files shows in so many
WHOLE_BYTES = 16 << 20  # data in plain tensors is compared whole up to this size, which takes 2 ms
_VALUES = Tensor, np.ndarray, np.generic, str, bytes, int, float
DIGITS = 8

_OPT_OUT = "If only a field differs that training does not use, pass Exact(compare_data=False)"
UNREPEATABLE = (
    "when a shard is loaded twice, its data differs. The dataset or collate_fn keeps state, or draws from a generator "
    f"that it creates unseeded: use torch's, numpy's or Python's global generator there. {_OPT_OUT}"
)


def digest(dataset: Any, batches: list[Any], whole: bool) -> str:
    """`batches` were loaded from the data set. With `whole`, all its samples are in use."""
    leaves = [each for each in nested.leaves(batches, _children) if isinstance(each, _VALUES)]
    # Beside tensors, strings tend to be paths, which may differ by host.
    values = [each for each in leaves if isinstance(each, Tensor | np.ndarray)] or leaves
    parts = [str(len(dataset)) if isinstance(dataset, Sized) else ""]
    for each in [*values, *(_storage(dataset) if whole else ())]:
        with suppress(TypeError):  # an array of objects, for one
            parts.append(fingerprint(each))
    return fingerprint(parts)[:DIGITS]


def holds_only_tensors(dataset: Any) -> bool:
    """Whether reading it runs no code but torch's indexing."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return all(type(each) is Tensor for each in (dataset.tensors if type(dataset) is TensorDataset else [dataset]))


def size_of(batch: Any) -> int:
    """Its tensors' and arrays' bytes."""
    return sum(each.nbytes for each in nested.leaves(batch, _children) if isinstance(each, Tensor | np.ndarray))


def require_equal(digests: Sequence[str | bytes], what: str) -> None:
    """Takes every rank's digest, which is empty for one that has loaded nothing."""
    ranks = {each: rank for rank, each in reversed(list(enumerate(digests))) if each}
    if len(ranks) > 1:
        first, other = sorted(ranks.values())[:2]
        raise SharedError(
            f"the data of {what} differs between rank {first} and rank {other}. Every rank must hold the whole "
            "dataset, with the same samples at the same indices: call instep.seed before building it, and sort what "
            f"comes from a set, os.listdir or glob. {_OPT_OUT}"
        )


def _children(value: Any) -> nested.Children | None:
    return nested.sorted_children(value) if isinstance(value, Mapping) else nested.object_children(value)


def _storage(dataset: Any) -> list[Any]:
    parts = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    if type(dataset) is Subset and 8 * len(dataset) <= WHOLE_BYTES:
        parts = [dataset.indices if isinstance(dataset.indices, Tensor) else np.asarray(dataset.indices)]
    plain = all(type(each) is np.ndarray or (type(each) is Tensor and not each.is_sparse) for each in parts)
    return list(parts) if plain and sum(each.nbytes for each in parts) <= WHOLE_BYTES else []
