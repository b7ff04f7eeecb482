"""The values that a recording keeps: samples, noise and weights.

Samples are whatever the script made them, so they are pickled. A tape lives in the check's scratch folder, and only
other launches of the same script, in their sandbox, ever unpickle it.
"""

import io
import os
import pickle
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from instep.check.scaling import events
from instep.check.scaling.launch_events import Run
from instep.check.scaling.probes import journal
from instep.instrument.tensors import array_of
from instep.torch_compat import fake_device

MOST_BYTES = 1 << 30  # of samples and noise, for one process

recording = Run(0, [])


class Entry(NamedTuple):
    path: Path
    start: int
    size: int

    def read(self) -> Any:
        with open(self.path, "rb") as file:
            file.seek(self.start)
            return pickle.load(file)


_index: dict[tuple[int, str], dict[int, list[Entry]]] = defaultdict(lambda: defaultdict(list))
_spent = 0


def store(key: str, value: Any, replica: int = 0, counted: bool = True) -> None:
    global _spent
    if _spent > MOST_BYTES:
        return journal.once(events.Failed(f"the data of a few steps takes more than {MOST_BYTES >> 30} GiB"))
    with open(journal.path(events.TAPE_SUFFIX), "ab") as file:
        start = file.seek(0, os.SEEK_END)
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
        size = file.tell() - start
    _spent += size * counted
    journal.write(events.Stored(key, replica, start, size))


def load(directory: Path, lineages: Sequence[str]) -> None:
    global recording
    recording = Run.read(directory, lineages)
    for process in recording.processes:
        path = process.path.with_suffix(events.TAPE_SUFFIX)
        for event in process.events:
            if isinstance(event, events.Stored):
                _index[process.rank, event.key][event.replica].append(Entry(path, event.start, event.size))


def entries(rank: int, key: str) -> dict[int, list[Entry]]:
    """By replica, in the order in which they were stored."""
    return _index.get((rank, key), {})


def first(rank: int, key: str) -> Entry | None:
    return next((each[0] for each in entries(rank, key).values()), None)


def keys(rank: int) -> list[str]:
    return [key for owner, key in _index if owner == rank]


class _Pickler(pickle.Pickler):
    """Torch would pickle all of the memory that a tensor views, which for a sample is the whole dataset."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_quantized:
            on_device = value.is_cuda or fake_device.index_of(value) is not None
            return _tensor, (array_of(value), value.dtype, on_device, value.requires_grad)
        if isinstance(value, np.memmap):
            return np.array, (np.asarray(value),)
        return NotImplemented


def _tensor(array: np.ndarray, dtype: torch.dtype, on_device: bool, requires_grad: bool) -> torch.Tensor:
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy()).to(dtype)
    return (tensor.cuda() if on_device else tensor).requires_grad_(requires_grad)


def same(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return np.array_equal(one, other)
    return _bytes_of(one) == _bytes_of(other)


def _bytes_of(value: Any) -> bytes:
    _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


@cache
def batch_sizes() -> set[int]:
    """The leading dimensions of what the recording's models were given."""
    return {size for step in recording.of(events.Step) for size in step.sizes}
