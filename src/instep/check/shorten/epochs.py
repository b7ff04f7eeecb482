"""Stands between a DataLoader and its sampler: records the whole epoch's indices, and passes on a few batches."""

import time
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from instep.check import events
from instep.check.launch.plan import Limits, Variation
from instep.check.probes import contents, datasets, endless, journal, nondeterminism, position, timeline
from instep.torch_compat import loading

_EPOCHS_IN_FULL = 2  # of a long loader; of later ones only the first batches are recorded
MOST_INDICES = 16_000_000  # of one rank's epoch; a longer one is judged by its beginning
_UNSIZED_INDICES = 100_000  # a sampler with no length that gives more than this is taken to be endless
_EVALUATED_BATCHES = 3  # a job that saves every few steps evaluates as often
# A stream is read on until one of these is reached, which takes about a second where its samples are cheap.
_SKIM_BATCHES, _SKIM_SAMPLES, _SKIM_BYTES = 5_000, 50_000, 128 << 20
_SKIM_CPU_SECONDS, _SKIM_SECONDS = 3.0, 10.0  # for streams whose samples are slow to make or to fetch


@dataclass(slots=True)
class FetchRequest:
    """What a fetcher is asked for."""

    key: events.BatchKey
    indices: Any


class _BatchSamplerIterator:
    """What torch's BatchSampler gives, with a way to take the rest of an epoch that makes no list for each batch."""

    def __init__(self, batcher: BatchSampler) -> None:
        self.size, self._drops_last = batcher.batch_size, batcher.drop_last
        self._indices = chain.from_iterable([batcher.sampler])  # the sampler starts at the first batch, as in torch

    def __iter__(self) -> "_BatchSamplerIterator":
        return self

    def __next__(self) -> list[Any]:
        batch = list(islice(self._indices, self.size))
        if len(batch) < (self.size if self._drops_last else 1):
            raise StopIteration
        return batch

    def remaining(self, batches: int) -> list[Any]:
        indices = list(islice(self._indices, batches * self.size))
        return indices[: len(indices) - len(indices) % self.size] if self._drops_last else indices


class Epochs:
    """The passes over one loader. Its iterators take this for their sampler."""

    source: datasets.UnderlyingDataset

    def __init__(
        self,
        number: int,
        loader: DataLoader,
        limits: Limits,
        variation: Variation,
        audited: bool,
        registry: datasets.DatasetProbe,
        forwards: timeline.ForwardCounter,
    ) -> None:
        self.made_at = registry.made_at(loader)
        self._datasets, self._forwards = registry, forwards
        self.number, self.limits, self.epoch, self.altered = number, limits, -1, False
        self._variation, self._notes_indices = variation, audited or limits.resumable is not None
        self._iterable = isinstance(loader.dataset, IterableDataset)
        self._batched = loader.batch_sampler is not None
        self._whole = None if number in variation.whole_loaders else limits.whole
        self._samples = None if number in variation.whole_loaders else limits.samples
        self._unordered: str | None = None
        self._extra = (position.rank(), number) in variation.longer
        self._cuts_evaluation_only = limits.resumable is not None and not limits.resumable.cuts_epochs
        if self._cuts_evaluation_only or (self._iterable and endless.looks_endless(loader.dataset)):
            self._whole = None

    def begin(self, loader: DataLoader) -> None:
        self.epoch += 1
        if not self.epoch or not self.source.is_current(loader.dataset):
            self.source = self._datasets.underlying(loader.dataset, self._notes_indices)
        self._sampler = loading.index_sampler(loader)
        self.length = _length_of(loader.dataset) if self._iterable else _length_of(self._sampler)
        if self._iterable and self.length is not None:
            size = loader.batch_size or 1
            self.length = self.length // size if loader.drop_last else -(-self.length // size)
        if not self.epoch:
            self._datasets.describe(self.number, loader, self.source)
        if not loader.in_order and loader.num_workers > 1:
            self._unordered = nondeterminism.suspect("completion", "a DataLoader with in_order=False", self.made_at)

    def shortened(self, length: int) -> int:
        """How many batches the script gets of an epoch that has `length`."""
        if self._whole is None or length <= self._whole:
            return length
        return self.limits.head + 1 + self._extra

    def arriving(self, batches: Iterator[Any], is_replay: bool = False) -> Iterator[Any]:
        """The batches as the script gets them. An iterable dataset can only be ended here."""
        if (position.rank(), self.number) in self._variation.unread:
            self._skim(batches)
        if self._iterable and self._whole is not None and not is_replay:
            most = self._whole + self._extra if self.length is None else self.shortened(self.length)
            batches = self._ended(batches, most)
        if self._cuts_evaluation_only:
            batches = self._ended_if_evaluated(batches)
        return nondeterminism.in_some_order(self._unordered, batches) if self._unordered else batches

    def __len__(self) -> int:
        return self.shortened(len(self._sampler))

    def __iter__(self) -> Iterator[FetchRequest]:
        is_stock = type(self._sampler) is BatchSampler and not self._iterable
        batches = _BatchSamplerIterator(self._sampler) if is_stock else self._sample(lambda: iter(self._sampler))
        if not self._iterable:
            batches = self._chosen(batches, self.epoch)
        keys = (events.BatchKey(*place, batch) for place in [(self.number, self.epoch)] for batch in count())
        return (FetchRequest(key, self._cut(indices)) for indices, key in zip(batches, keys, strict=False))

    def _ended(self, batches: Iterator[Any], most: int) -> Iterator[Any]:
        yield from islice(batches, most)
        if most != self.length and (following := next(batches, None)) is not None:
            self._note(f"an iterable dataset was ended after {most} batches an epoch")
            if self._variation.skims:
                self._skim(chain([following], batches))

    def _ended_if_evaluated(self, batches: Iterator[Any]) -> Iterator[Any]:
        """An evaluation begins at its first batch in a resumed launch too, so it can be cut by counting."""
        backwards, evaluated = position.process.backwards, 0
        for batch in batches:
            evaluations = self._forwards.evaluations
            yield batch
            evaluated += self._forwards.evaluations > evaluations
            if evaluated >= _EVALUATED_BATCHES and position.process.backwards == backwards:
                return

    def _skim(self, batches: Iterator[Any]) -> None:
        """It advances the generators that the stream draws from, so a launch that skims is compared with no other."""
        if self.epoch:
            return
        numbers: list[int] = []
        began, cpu_began, complete = time.monotonic(), time.process_time(), False
        samples = size = 0
        for fetched in batches:
            numbers.append(fetched.key.batch)
            samples += fetched.samples
            size += contents.bytes_of(fetched.batch)
            if len(numbers) >= _SKIM_BATCHES or samples >= _SKIM_SAMPLES or size >= _SKIM_BYTES:
                break
            if time.monotonic() - began > _SKIM_SECONDS or time.process_time() - cpu_began > _SKIM_CPU_SECONDS:
                journal.once(events.Remark("time limit", "an iterable dataset was slow, so less of it was read"))
                break
        else:
            complete = True
        position.process.sampler_seconds += time.process_time() - cpu_began
        journal.write(events.Skimmed(self.number, self.epoch, numbers, complete))

    def _chosen(self, batches: Iterator[Any], epoch: int) -> Iterator[Any]:
        """The first batches are drawn as the script asks for them, as they would be in the real job."""
        short = self.length is not None and self.shortened(self.length) < self.length
        head = self.shortened(self.length or 0) - 1 if short else self._whole
        seen: list[Any] = []
        while head is None or len(seen) < head:
            if not (drawn := self._take(batches, 1)):
                return self._record(epoch, [], complete=True)
            seen += drawn
            self._record(epoch, drawn, complete=False)
            yield self._swapped(drawn[0], seen) if len(seen) == self.length else drawn[0]
        yield from self._rest(batches, epoch, seen)

    def _rest(self, batches: Iterator[Any], epoch: int, seen: list[Any]) -> Iterator[Any]:
        size = max(len(seen[0]), 1) if isinstance(seen[0], Sized) else 1
        expected = _UNSIZED_INDICES // size if self.length is None else self.length - len(seen)
        if expected * size > MOST_INDICES:
            expected, rest = 1, self._take(batches, 1)
            self._record(epoch, rest, complete=False)
        elif isinstance(batches, _BatchSamplerIterator) and self.length is not None and expected > 1:
            expected, rest = 1, self._skip(batches, epoch, expected)
        else:
            rest = self._take(batches, expected + 1)
            self._record(epoch, rest, complete=len(rest) <= expected)
        if len(rest) > expected:  # an endless sampler, which the script does not expect to stop
            yield from rest
            yield from chain.from_iterable(iter(lambda: self._take(batches, 1), []))
        elif rest:
            if len(rest) > 1 or self.length != len(seen) + 1:
                self._note(f"long epochs were shortened to their first {len(seen)} batches and their last")
            yield self._swapped(rest[-1], seen)

    def _skip(self, batches: _BatchSamplerIterator, epoch: int, expected: int) -> list[Any]:
        """The last batch, and one more if the sampler goes on past its length."""
        indices = self._sample(lambda: batches.remaining(expected))
        more, count = self._take(batches, 1), -(-len(indices) // batches.size)
        last = indices[(count - 1) * batches.size :]
        del indices[(count - 1) * batches.size :]
        if epoch < _EPOCHS_IN_FULL or len(indices) < _UNSIZED_INDICES:
            self._record(epoch, [indices, last], complete=not more, count=count)
        return [last, *more] if last else []

    def _take(self, batches: Iterator[Any], most: int) -> list[Any]:
        # Some batch samplers refill one list.
        return self._sample(lambda: [each[:] if type(each) is list else each for each in islice(batches, most)])

    def _sample(self, action: Any) -> Any:
        position.thread.sampling = events.BatchKey(self.number, self.epoch, 0)
        began = time.process_time()
        try:
            return action()
        finally:
            position.process.sampler_seconds += time.process_time() - began
            position.thread.sampling = None

    @journal.shielded
    def _record(self, epoch: int, batches: list[Any], complete: bool, count: int | None = None) -> None:
        if self._notes_indices:
            indices, last_size = self._sample(lambda: self.source.underlying(batches))
            count = len(batches) if count is None else count
            journal.write(events.Indices(self.number, epoch, indices.tobytes(), count, last_size, complete))

    def _cut(self, indices: Any) -> Any:
        if self._samples is None or not self._batched or not isinstance(indices, Sized):
            return indices
        if len(indices) > self._samples:
            self.altered = True
            journal.once(events.Remark("cut", f"large batches were reduced to {self._samples} samples"))
            return indices[: self._samples]  # type: ignore[index]
        return indices

    def _swapped(self, last: Any, seen: list[Any]) -> Any:
        """The last batch, with its last sample replaced by another of this rank's if the launch asks for that."""
        if (position.rank(), self.number) not in self._variation.swaps:
            return last
        others = [index for batch in seen for index in (batch if self._batched else [batch])]
        other = others[(1 + self.epoch + 3 * self._variation.swap_choice) % max(len(others) - 1, 1)]
        return [*last[:-1], other] if self._batched else other

    def _note(self, text: str) -> None:
        self.altered = True
        journal.once(events.Remark("shortened", text))


def _length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:  # TypeError, NotImplementedError, or whatever a stream of unknown length chooses
        return None
