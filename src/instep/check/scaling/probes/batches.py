"""Records a DataLoader's samples before they are collated. In a replay the script collates them again.

Collated batches could not be joined where they are padded, and an index may mean another sample on each rank.
"""

import inspect
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

from torch.utils.data import DataLoader

from instep.check.events import BatchKey
from instep.check.probes import position
from instep.check.scaling import events
from instep.check.scaling.probes import joining, sites
from instep.check.scaling.probes.context import ProbeContext, ScalingProbe
from instep.check.shorten import loaders
from instep.instrument.journal import shielded
from instep.report.places import Place

RecordedBatch = tuple[int, BatchKey]  # a rank, and a batch of its recording

_MOST_REASON = 300  # characters; an error may quote a whole sample


@dataclass
class _ReplayedPass:
    recorded: dict[int, events.RecordedPass]  # by rank
    batched: bool
    batch_size: int | None
    place: Place | None


def scope(key: BatchKey) -> str:
    return f"batch {key.loader} {key.epoch} {key.batch}"


class LoaderReplay(ScalingProbe):
    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self.has_begun = False
        self._events = context.recorded.events
        self._counts: Counter[str] = Counter()
        self._passes: dict[tuple[int, int], _ReplayedPass] = {}
        self._length_names: weakref.WeakKeyDictionary[DataLoader, dict[str, str]] = weakref.WeakKeyDictionary()
        self._lengths: weakref.WeakKeyDictionary[DataLoader, events.LoaderLength] = weakref.WeakKeyDictionary()
        self._asked: list[int] = []
        self._used, self._is_dispatched = cache(self._find_used), cache(self._find_dispatched)

    def install(self) -> None:
        self.keep(loaders.listen(began=self._began))
        self.wrap(DataLoader, "__len__", self._length)
        if self.config.role == "record":
            self.keep(loaders.listen(samples=self._record))
        # The second function learns which number a loader has, and leaves its length alone.
        self.keep(loaders.replay(self._feed, self._asked.append))

    @property
    def is_read_by_all_ranks(self) -> bool:
        return all(map(self._used, range(self.recorded.world)))

    def sources(self, key: BatchKey) -> list[RecordedBatch]:
        """The recorded batches that make up one of this launch's."""
        if (this := self._passes.get((key.loader, key.epoch))) is None:
            return []

        def of(rank: int, index: int) -> RecordedBatch:
            return rank, BatchKey(this.recorded[rank].loader, this.recorded[rank].epoch, index)

        world, config, ranks = self.recorded.world, self.config, self.context.ranks_of(key.batch)
        if len(this.recorded) == world:
            return [of(rank, key.batch // config.micro_batches) for rank in ranks]
        if position.rank() or not self._is_dispatched(this.recorded[0].loader):
            return [of(position.rank(), key.batch)]
        if config.reference:
            return [of(0, key.batch // config.micro_batches * world + rank) for rank in ranks]
        return [of(0, key.batch // world * world + (key.batch + config.shift) % world)]

    def _numbered(self, name: str) -> str:
        self._counts[name] += 1
        return f"{name}:{self._counts[name]}"

    @shielded
    def _began(self, loader: DataLoader, epochs: Any) -> None:
        self.has_begun, name = True, self._numbered(sites.name("pass", self.context.sites.user_frames()))
        size = _batch_size(loader)
        self.journal.write(events.RecordedPass(name, epochs.number, epochs.epoch, size, epochs.length))
        if self.config.role == "record":
            return
        by_rank = enumerate(self._events.by_rank(events.RecordedPass))
        recorded = {rank: each for rank, passes in by_rank for each in passes if each.name == name}
        if 0 in recorded and self._is_dispatched(recorded[0].loader):
            recorded = {0: recorded[0]}  # the others begin the pass, and never read it
        if position.rank() in recorded:
            batched = loader.batch_sampler is not None
            self._passes[epochs.number, epochs.epoch] = _ReplayedPass(recorded, batched, size, position.place())

    def _record(self, key: BatchKey, samples: Any) -> None:
        try:
            self.context.writer.store(scope(key), samples)
        except Exception as error:
            reason = f"a loader's samples cannot be pickled, so they cannot be replayed: {error}"
            self.journal.once(events.LaunchUnusable(reason[:_MOST_REASON]))

    def _feed(self, loader: int, epoch: int) -> Iterator[Any] | None:
        return self._replayed(loader, epoch) if (loader, epoch) in self._passes else None

    def _replayed(self, loader: int, epoch: int) -> Iterator[Any]:
        this = self._passes[loader, epoch]
        for index in count():
            wanted = self.sources(BatchKey(loader, epoch, index))
            used = (self.recorded.first(rank, scope(key)) for rank, key in wanted if key in self._used(rank))
            parts = [entry.read() for entry in used if entry]
            if not parts or (len(parts) < len(wanted) and len(this.recorded) > 1):
                return
            listed = this.batched and isinstance(parts[0], list)
            if self.config.reference and not index and self._is_trained_on(this.recorded[0].loader):
                size = this.recorded[0].batch_size or (len(parts[0]) if listed else 0)
                self.context.note_sizes(events.BatchSizes(size, this.batch_size or size, size * len(wanted)))
            if len(parts) == 1:
                yield parts[0]
            else:
                yield self.context.join(parts, 0) if listed else self._join_batches(parts, this)

    def _join_batches(self, parts: list[Any], this: _ReplayedPass) -> Any:
        self.journal.once(
            events.AssumedJoin(this.place, "this loader's batches were concatenated along their first dimension")
        )
        try:
            return joining.join_batches(parts)
        except Exception as error:
            what = f"the dataset makes whole batches, which cannot be concatenated ({error})"
            self.journal.once(events.Unjoinable("", this.place, what))
            return parts[0]

    def _find_used(self, rank: int) -> set[BatchKey]:
        """Workers load more batches than a shortened epoch delivers."""
        return {key for step in self._events.of(events.OptimizerStep, rank) for key in step.batches}

    def _is_trained_on(self, loader: int) -> bool:
        """A script may make a new loader for each epoch, so this goes by how steadily each one feeds steps."""
        steps = self._events.of(events.OptimizerStep, 0)
        fed = Counter(each for step in steps for each in {key.loader for key in step.batches})
        return 2 * fed[loader] > max(fed.values(), default=0)

    def _find_dispatched(self, loader: int) -> bool:
        """Accelerate may have the first rank load every rank's batches, and send them on."""
        backwards = sum(step.backwards for step in self._events.of(events.OptimizerStep, 0))
        loaded = sum(key.loader == loader for key in self._used(0))
        return not self._used(1) and loaded >= backwards * self.recorded.world > backwards

    def _length(self, original: Callable[..., int], loader: DataLoader) -> int:
        """Schedules and accumulation are computed from it, so it must be what the ranks saw."""
        self._asked.clear()
        shown = original(loader)
        if not self._asked:
            return shown
        site, names = sites.name("len", self.context.sites.user_frames()[:1]), self._length_names.setdefault(loader, {})
        if site not in names:
            names[site] = self._numbered(site)
        true = inspect.unwrap(original)(loader)
        if self.config.role == "record":
            self.journal.once(events.LoaderLength(names[site], self._asked[-1], shown, true, _batch_size(loader)))
            return shown
        if loader not in self._lengths:
            lengths = self._events.of(events.LoaderLength, self.context.ranks_of(0)[0])
            if (recorded := next((each for each in lengths if each.name == names[site]), None)) is None:
                return shown
            self._lengths[loader] = recorded
        return self._replayed_length(self._lengths[loader], true, _batch_size(loader))

    def _replayed_length(self, recorded: events.LoaderLength, true: int, batch_size: int | None) -> int:
        theirs = recorded.true if self.config.forecast else recorded.shown
        if not self.config.reference:
            return theirs
        is_read = any(each.loader == recorded.loader for each in self._events.of(events.RecordedPass, 0))
        if (is_read and not self._is_dispatched(recorded.loader)) or theirs != recorded.true:
            return theirs * self.config.micro_batches
        # A loader that a framework shards later: its length is what it would be with the batches that it gets here.
        joined = (recorded.batch_size or 1) * len(self.context.ranks_of(0))
        return math.ceil(true * (batch_size or 1) / joined)


def _batch_size(loader: DataLoader) -> int | None:
    sampler: Any = loader.batch_sampler
    size = loader.batch_size or getattr(sampler, "batch_size", None)
    if not isinstance(size, int):
        return None
    return size // sampler.num_processes if getattr(sampler, "split_batches", False) else size  # Accelerate's
