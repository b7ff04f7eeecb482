"""Digests some samples of each dataset, since the same index may mean another sample on another rank."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from instep.check import events
from instep.check.probes import contents, datasets, draws, forking, journal, position
from instep.check.probes.datasets import UnderlyingDataset
from instep.check.rng.probes import generators
from instep.check.shorten import loaders
from instep.instrument.probe import Probe
from instep.torch_compat import modes

# The budget for one dataset. Loading this much from memory or a local disk takes a fraction of a second.
_MOST_SAMPLES, _MOST_BYTES = 2048, 32 << 20
_FEWEST_SAMPLES = 8  # whatever their size, since fewer cannot tell two datasets apart
_CPU_SECONDS, _SECONDS = 1.0, 10.0  # for samples that are slow to make or to fetch; the report says when these cut
_COMMON_INDICES = 24  # that are loaded for every subset of a dataset, to tell whether two datasets are one
_MOST_DATASETS = 8  # of the loaders that one line makes, as for each fold or each epoch
_RICH_SAMPLES = 4  # if these hold measurements, the rest do
_STRIDE = 1_000_003  # a prime, so that any first few indices are spread over the whole dataset
_MOST_CHARACTERS = 200  # of an error's text
_TENSORS = (torch.Tensor, torch.utils.data.TensorDataset)  # indexing these changes nothing and draws nothing


class SampleDigestProbe(Probe):
    def __init__(self) -> None:
        super().__init__()
        self._done: set[tuple[int, int]] = set()
        self._counts: Counter[object] = Counter()

    def install(self) -> None:
        self.keep(loaders.listen(began=self._began))

    @journal.shielded
    def _began(self, loader: Any, epochs: Any) -> None:
        source, made = epochs.source, epochs.made_at
        if isinstance(source.dataset, torch.utils.data.IterableDataset) or not hasattr(source.dataset, "__len__"):
            return
        key, module = (source.number, contents.digest_of(source.members)), type(source.dataset).__module__
        if key in self._done or self._counts[made] >= _MOST_DATASETS or module.startswith("instep."):
            return
        self._done.add(key)
        self._counts[made] += 1
        if type(source.dataset) in _TENSORS:  # these may be on a GPU, which a forked child cannot use
            began = time.process_time()
            for event in _digests(source, _SameDraws(is_augmentation=True)):
                journal.write(event)
            position.process.sampler_seconds += time.process_time() - began
        elif failure := forking.record_in_child(partial(_digests_with_same_draws, source)):
            journal.write(events.SampleDigestsFailed(source.number, failure))


def _digests_with_same_draws(source: UnderlyingDataset) -> list[events.Event]:
    try:
        same_draws = _SameDraws(is_augmentation=bool(datasets.stored_rows(source.dataset)))
        draws.only(same_draws)
        position.thread.fetching = events.BatchKey(-1, 0, 0)
        return _digests(source, same_draws)
    except Exception as error:
        return [events.SampleDigestsFailed(source.number, f"raised {error!r}"[:_MOST_CHARACTERS])]


def _digests(source: UnderlyingDataset, same_draws: "_SameDraws") -> list[events.Event]:
    size, stored = len(source.dataset), datasets.stored_rows(source.dataset)
    found: dict[int, int] = {}
    remarks: list[events.Event] = []
    rich, loaded_bytes = True, 0
    deadline, cpu_deadline = time.monotonic() + _SECONDS, time.process_time() + _CPU_SECONDS
    for index in dict.fromkeys(_indices(size, source.members)):
        if len(found) >= _FEWEST_SAMPLES and loaded_bytes >= _MOST_BYTES:
            break
        if len(found) >= _FEWEST_SAMPLES and (time.monotonic() > deadline or time.process_time() > cpu_deadline):
            remarks.append(events.Remark("time limit", "a dataset was slow, so fewer of its samples were compared"))
            break
        same_draws.next_sample()
        sample = source.dataset[index]
        with modes.without_overrides():
            found[index] = contents.digest_of(sample)
            loaded_bytes += contents.bytes_of(sample)
            rich = rich and (len(found) > _RICH_SAMPLES or contents.is_rich(sample))
    first = list(found)[:_FEWEST_SAMPLES]
    rows = contents.digest_of([rows[index] for rows in stored for index in first]) if stored else 0
    digests = events.SampleDigests(source.number, size, [*found], [*found.values()], same_draws.drew, rich, rows)
    return [digests, *remarks]


def _indices(size: int, members: np.ndarray | None) -> list[int]:
    common = [index * _STRIDE % size for index in range(min(size, _COMMON_INDICES))]
    count = size if members is None else len(members)
    spread = np.arange(min(count, _MOST_SAMPLES)) * _STRIDE % max(count, 1)
    return common + (spread if members is None else members[spread]).tolist()


class _SameDraws:
    """Gives every sample the same augmentation. A generator that is seeded to compute a sample is part of it."""

    def __init__(self, is_augmentation: bool) -> None:
        self._is_augmentation, self.drew = is_augmentation, False

    def next_sample(self) -> None:
        self._serial = generators.seedings.count
        self._rewound: set[object] = set()

    def __call__(self, call: draws.DrawCall, proceed: Callable[[], Any]) -> Any:
        generator = generators.NamedGenerator.of(call)
        if generator.identity not in self._rewound and (
            self._is_augmentation or generator.seeded.serial <= self._serial
        ):
            generator.rewind()
            self.drew = True
        self._rewound.add(generator.identity)
        return proceed()
