"""The values that a recording keeps: samples, random draws and weights.

Samples are whatever the script made them, so they are pickled. The files live in the check's scratch folder, and only
other launches of the same script, in their sandbox, ever unpickle them.
"""

import io
import os
import pickle
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from instep.check.scaling import events
from instep.check.scaling.launch_events import ScalingRecords
from instep.instrument import fake_device
from instep.instrument.journal import Journal
from instep.instrument.tensors import array_of

_MOST_BYTES = 1 << 30  # of samples and draws, for one process
MOST_ELEMENTS = 1 << 25  # of one recorded tensor; a larger one is no batch, and would soon fill that


class PickledValue(NamedTuple):
    path: Path
    start: int
    batches: int = 0

    def read(self) -> Any:
        with open(self.path, "rb") as file:
            file.seek(self.start)
            return pickle.load(file)


class ValueWriter:
    def __init__(self, journal: Journal, path: Callable[[], Path]) -> None:
        """`path()` is the file of the process that calls it."""
        self._journal, self._path = journal, path
        self._spent = 0

    def store(self, key: str, value: Any, replica: int = 0, counted: bool = True, batches: int = 0) -> None:
        if self._spent > _MOST_BYTES:
            reason = f"the data of a few steps takes more than {_MOST_BYTES >> 30} GiB"
            return self._journal.once(events.LaunchUnusable(reason))
        with open(self._path(), "ab") as file:
            start = file.seek(0, os.SEEK_END)
            _SamplePickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
            self._spent += (file.tell() - start) * counted
        self._journal.write(events.StoredValue(key, replica, start, batches))


class RecordedValues:
    def __init__(self, directory: Path, lineages: Sequence[str]) -> None:
        """It is empty without `lineages`, as in the launch that records."""
        self.events = ScalingRecords.read(directory, lineages) if lineages else ScalingRecords(0, [])
        self.world = self.events.world
        self._index: dict[tuple[int, str], dict[int, list[PickledValue]]] = defaultdict(lambda: defaultdict(list))
        for process in self.events.processes:
            path = process.path.with_suffix(events.VALUES_SUFFIX)
            for event in process.events:
                if isinstance(event, events.StoredValue):
                    value = PickledValue(path, event.start, event.batches)
                    self._index[process.rank, event.key][event.replica].append(value)

    def entries(self, rank: int, key: str) -> dict[int, list[PickledValue]]:
        """By replica, in the order in which they were stored."""
        return self._index.get((rank, key), {})

    def first(self, rank: int, key: str) -> PickledValue | None:
        return next((each[0] for each in self.entries(rank, key).values()), None)

    def keys(self, rank: int) -> list[str]:
        return [key for owner, key in self._index if owner == rank]

    @cached_property
    def batch_sizes(self) -> set[int]:
        """The leading dimensions of what the recording's models were given."""
        return {size for step in self.events.of(events.OptimizerStep) for size in step.sizes}


class _SamplePickler(pickle.Pickler):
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
    _SamplePickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()
