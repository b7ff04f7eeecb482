"""Learns what lies behind a dataset's indices, since the same index may mean another sample on another rank.

Samples are loaded in a forked child, so that the script's own dataset and generators are left as they were.
"""

import fcntl
import os
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import psutil
import torch

from instep.check import events
from instep.check.probes import contents, datasets, draws, journal, position
from instep.check.probes.datasets import UnderlyingDataset
from instep.check.rng.probes import seeding, streams
from instep.check.shorten import loaders
from instep.torch_compat import fake_device

LANDMARKS = 24  # indices that every survey of a dataset loads, by which two datasets are told to be one
_MOST_SAMPLES = 2048
_MOST_SURVEYS = 8  # of the loaders that one line makes
_TENSORS = (torch.Tensor, torch.utils.data.TensorDataset)  # indexing these changes nothing and draws nothing
_CPU_SECONDS, _SECONDS = 0.25, 2.0
_GIVE_UP_SECONDS = 20

_done: set[tuple[int, int]] = set()
_counts: Counter[object] = Counter()


def install() -> None:
    loaders.listen(began=_began)


@journal.guarded
def _began(loader: Any, epochs: Any) -> None:
    source = epochs.source
    if isinstance(source.dataset, torch.utils.data.IterableDataset) or not hasattr(source.dataset, "__len__"):
        return
    name, made = (source.number, contents.digest_of(source.members)), datasets.made_at(loader)
    if name in _done or _counts[made] >= _MOST_SURVEYS or type(source.dataset).__module__.startswith("instep."):
        return
    _done.add(name)
    _counts[made] += 1
    if type(source.dataset) in _TENSORS:  # these may be on a GPU, which a forked child cannot use
        began = time.process_time()
        journal.write(_survey(source, _Still(augments=True)))
        position.sampler_seconds += time.process_time() - began
    elif status := _in_a_child(source):
        reasons = {-signal.SIGALRM: f"took over {_GIVE_UP_SECONDS} s"}
        journal.write(
            events.SampleDigestsFailed(source.number, reasons.get(status, f"ended its process with status {status}"))
        )


def _in_a_child(source: UnderlyingDataset) -> int:
    """Returns its exit status, which is 0 if it has recorded how it went."""
    offsets = {file.fd: os.lseek(file.fd, 0, os.SEEK_CUR) for file in psutil.Process().open_files()}
    if child := journal.fork_aside():
        _, status = os.waitpid(child, 0)
        for descriptor, offset in offsets.items():  # a fork shares them
            with suppress(OSError):
                if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                    os.lseek(descriptor, offset, os.SEEK_SET)
        return os.waitstatus_to_exitcode(status)
    status = 1
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_GIVE_UP_SECONDS)
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        journal.write(journal.silently(_survey_held_still, source))
        status = 0
    finally:
        os._exit(status)


def _survey_held_still(source: UnderlyingDataset) -> events.SampleDigests | events.SampleDigestsFailed:
    try:
        still = _Still(augments=bool(datasets.stored_rows(source.dataset)))
        draws.only(still)
        position.thread.fetching = events.BatchKey(-1, 0, 0)
        return _survey(source, still)
    except Exception as error:
        return events.SampleDigestsFailed(source.number, f"raised {error!r}"[:200])


def _survey(source: UnderlyingDataset, still: "_Still") -> events.SampleDigests:
    size = len(source.dataset)
    found: dict[int, int] = {}
    stored, rich = datasets.stored_rows(source.dataset), True
    began, cpu_began = time.monotonic(), time.process_time()
    for index in _indices(size, source.members):
        late = time.monotonic() - began > _SECONDS or time.process_time() - cpu_began > _CPU_SECONDS
        if late and len(found) >= 8:
            break
        if index not in found:
            still.next_sample()
            sample = source.dataset[index]
            with fake_device.without_overrides():
                found[index] = contents.digest_of(sample)
                rich = rich and (len(found) > 4 or contents.is_rich(sample))
    rows = contents.digest_of([rows[index] for rows in stored for index in list(found)[:8]]) if stored else 0
    return events.SampleDigests(source.number, size, list(found), list(found.values()), still.drew, rich, rows)


def _indices(size: int, members: np.ndarray | None) -> list[int]:
    """Landmarks first. A prime stride then spreads any beginning of the rest over the whole dataset."""
    landmarks = [index * 1_000_003 % size for index in range(min(size, LANDMARKS))]
    count = size if members is None else len(members)
    spread = np.arange(min(count, _MOST_SAMPLES)) * 1_000_003 % max(count, 1)
    return landmarks + (spread if members is None else members[spread]).tolist()


class _Still:
    """Gives every sample the same augmentation. A stream that is seeded for a computed sample is part of the sample."""

    def __init__(self, augments: bool) -> None:
        self._augments, self.drew = augments, False

    def next_sample(self) -> None:
        self._serial = streams.serial
        self._rewound: set[object] = set()

    def __call__(self, call: draws.Call, proceed: Callable[[], Any]) -> Any:
        stream = streams.Stream.of(call)
        if stream.identity not in self._rewound and (self._augments or stream.seeded.serial <= self._serial):
            stream.rewind(seeding.unobserved)
            self.drew = True
        self._rewound.add(stream.identity)
        return proceed()
