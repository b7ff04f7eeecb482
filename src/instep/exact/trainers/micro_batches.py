"""A framework's DataLoader, read in groups of its own batches. Each is one shard, and a group is one step."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from itertools import islice, repeat
from typing import Any, NamedTuple, cast

from torch.utils import data

from instep.exact import data_check, held_data, loading, order
from instep.exact.errors import ExactError, SharedError
from instep.exact.loader import split_batch
from instep.exact.step import BatchInfo, Step
from instep.exact.trainers.job import Job
from instep.library import generators, seeds
from instep.library.distribute import SamplerDraw

_OPTIONS = ("collate_fn", "pin_memory")
_WORKER_OPTIONS = (
    *("num_workers", "worker_init_fn", "prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout"),
    "in_order",
)
_SHOWN = ("dataset", "sampler", "batch_sampler", "batch_size", "collate_fn", "drop_last", "num_workers")
_OTHER_DATA = (
    "the checkpoint was saved in the middle of an epoch, and the training data is not what it was in that epoch. Seed "
    "before building or splitting it, and sort what comes from a set, os.listdir or glob"
)
_DIFFERS_BY_RANK = (
    "the {} differs between rank 0 and rank {}. make_exact distributes the micro-batches itself, so give every rank "
    "the whole dataset and a sampler that ignores the ranks, and draw from a seeded generator or a global one"
)


@dataclass(frozen=True)
class Source:
    """What a DataLoader reads, as one process would."""

    loader: data.DataLoader[Any]
    batch_size: int = 1
    shuffle: bool = False
    batch_sampler: Any = None  # unless the order can be computed

    @property
    def is_stream(self) -> bool:
        return isinstance(self.loader.dataset, data.IterableDataset)

    def length(self) -> int | None:
        """Its micro-batches in an epoch."""
        try:
            if self.batch_sampler is not None:
                return len(self.batch_sampler)
            return len(order.ComputedOrder(self.loader.dataset, self.batch_size, False, self.loader.drop_last))  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            return None


def source_of(loader: Any) -> Source:
    if not isinstance(loader, data.DataLoader) or type(loader).__iter__ is not data.DataLoader.__iter__:
        raise ExactError(
            f"make_exact loads each micro-batch on the rank that needs it, which it cannot do for a "
            f"{type(loader).__name__}. Pass a torch DataLoader; for batches that are made already, one with "
            "batch_size=None"
        )
    if not getattr(loader, "in_order", True):
        raise ExactError("in_order=False makes the order of micro-batches depend on the workers' speed: leave it out")
    batches = loader.batch_sampler
    if isinstance(loader.dataset, data.IterableDataset):
        return Source(loader, loader.batch_size or 1)
    if batches is None:
        batches = data.BatchSampler(loader.sampler, 1, False)
    if type(batches) is data.BatchSampler and batches.drop_last == loader.drop_last:
        shuffle = _shuffles(batches.sampler, loader.dataset)
        if shuffle is not None:
            return Source(loader, batches.batch_size, shuffle)
    return Source(loader, batch_sampler=batches)


def _shuffles(sampler: Any, dataset: Any) -> bool | None:
    """None unless it takes every sample once, in order or shuffled."""
    if type(sampler) is data.DistributedSampler and len(sampler.dataset) == len(dataset):  # type: ignore[arg-type]
        return sampler.shuffle
    if type(sampler) is data.SequentialSampler and len(sampler) == len(dataset):
        return False
    whole = type(sampler) is data.RandomSampler and len(sampler) == len(sampler.data_source) == len(dataset)
    return True if whole and not sampler.replacement else None


class LoaderView:
    """Takes a DataLoader's place in a framework, and has the attributes that scripts read there."""

    def __init__(self, source: Source, length: int | None) -> None:
        self.source, self._length = source, length

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("this loader has no length")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __getattr__(self, name: str) -> Any:
        if name not in _SHOWN:
            raise AttributeError(f"under make_exact, the trainer's loader has no attribute {name!r}")
        return getattr(self.source.loader, name)


class Group(NamedTuple):
    info: BatchInfo  # its position is that of the last micro-batch, so a cursor counts micro-batches
    samples: list[int]  # of every micro-batch
    batches: list[Any]  # this rank's
    own: list[int]  # their places in the group


class GroupReader:
    """Every rank knows all of a group's indices, and loads its own micro-batches."""

    def __init__(self, job: Job, source: Source, trains: bool = False) -> None:
        """With `trains`, the groups are steps, in which ranks compare the digests of their data."""
        self._job, self._source, loader, engine = job, source, source.loader, job.engine
        self._compares = trains and engine.compare_data and engine.channel.size > 1
        refuse = partial(job.refuse, kind=ExactError)
        options = {name: getattr(loader, name) for name in _OPTIONS}
        if loader.batch_sampler is None:
            options["collate_fn"] = partial(_unbatched, loader.collate_fn)
        self._order: order.ComputedOrder | order.SamplerOrder | order.IterableOrder
        if source.is_stream:
            stream: Any = loader.dataset
            self._order = order.IterableOrder(stream, source.batch_size, loader.drop_last, engine.device, refuse)
            if loader.num_workers:
                warnings.warn(order.NO_WORKERS, stacklevel=1)
        else:
            options |= {name: getattr(loader, name) for name in _WORKER_OPTIONS}
            if source.batch_sampler is not None:
                self._order = order.SamplerOrder(source.batch_sampler, loader.dataset, engine.channel, refuse)
            else:
                self._order = order.ComputedOrder(loader.dataset, source.batch_size, source.shuffle, loader.drop_last)  # type: ignore[arg-type]
        self._requests = _Requests()
        self._data = loading.data_loader(loader.dataset, self._requests, engine.device, options)
        self.shards = cast(loading.Shards, self._data.dataset)
        self._is_new = True

    def mark_rebuilt(self) -> None:
        """The script makes another sampler or stream for later epochs, so this one's state need not be saved."""
        if self._order.source_state:
            self._order.source_state.lasts = False

    def has_read_all(self, cursor: order.Cursor) -> bool:
        """Whether this process has had every sample of the dataset in that epoch."""
        if not isinstance(self._order, order.ComputedOrder):
            return False
        return not (self._order.drops or cursor.resumed) and cursor.position == len(self._order)

    def read(self, cursor: order.Cursor, name: str, sizes: Iterable[int]) -> Iterator[Group]:
        """From the cursor on, in groups of these sizes. The name keys the order and the random streams."""
        groups: dict[int, Group] = {}  # by position, until their batches are loaded
        if self._compares and not self._source.is_stream:
            dataset: Any = self._source.loader.dataset
            samples = len(dataset) if isinstance(dataset, Sized) else 0
            self._job.engine.data_comparison.note(name, dataset, self.shards.collate, samples)
        self._requests.pending = self._request(cursor, name, sizes, groups)
        with self._job.engine.channel.reporting_errors():
            for label, batches, digest in self._data:
                if digest:
                    self._compare_data(cursor, digest)
                group = groups.pop(label.position)
                pieces = group.info.pieces if label.pieces else ()
                yield group._replace(info=group.info._replace(pieces=pieces, content=label.content), batches=batches)

    def _request(
        self, cursor: order.Cursor, name: str, sizes: Iterable[int], groups: dict[int, Group]
    ) -> Iterator[loading.LoadRequest]:
        channel, epoch, is_first = self._job.engine.channel, cursor.epoch, True
        key: seeds.Key = (self._job.engine.seed, name)
        comparison = self._job.engine.data_comparison
        batches = enumerate(self._order.batches(cursor, key), cursor.position)
        for size in sizes:
            if not (members := list(islice(batches, size))):
                return
            position, (_, digest) = members[-1]
            check = self._begin(cursor, key, digest) if is_first else None
            pieces = [((*key, "load", epoch, index), indices) for index, (indices, _) in members]
            ones, parts = split_batch(len(pieces), None, len(pieces), channel.rank, channel.hosts)
            *own, spare = [shard for shard, _ in parts]
            info = BatchInfo(position, digest, ones, pieces[spare], spare)
            if comparison.may_compare(name):
                info = info._replace(pieces=pieces)
            elif self._compares and self._source.is_stream:
                samples = [sample for _, batch in pieces for sample in batch]
                info = info._replace(content=held_data.digest(samples)[: data_check.DIGITS])
            groups[position] = Group(info, [len(indices) for _, indices in pieces], [], own)
            label = info._replace(spare=((), []))  # a stream's samples need not travel with it
            yield loading.LoadRequest(label, [pieces[shard] for shard in own], check, comparison.compares(name))
            is_first = False

    def _begin(self, cursor: order.Cursor, key: seeds.Key, digest: str) -> loading.DataCheck | None:
        """What all ranks load in order to compare it."""
        first, is_new, self._is_new = self._order.first(cursor, key), self._is_new, False
        if is_new:
            self._require_whole(cursor.epoch, key, first, digest)
        if not (first and self._job.engine.compare_data):
            return None
        whole = isinstance(self._order, order.ComputedOrder)
        return loading.DataCheck([((*key, "load", cursor.epoch, 0), first)], whole, twice=is_new)

    def _require_whole(self, epoch: int, key: seeds.Key, first: list[Any], digest: str) -> None:
        """Rank 0's order serves for all, so one that holds a rank's share would leave out the rest of the data."""
        sampler = self._source.batch_sampler
        if sampler is not None and first and self._job.engine.channel.rank:
            draw = SamplerDraw(sampler, (*key, "draw", epoch), generators.held_by(sampler))
            first = [index for batch in draw.take(1)[:1] for index in batch]
        everyone = self._job.gather("the start of a loader", (self._source.length(), repr(first), digest))
        if rank := next((rank for rank, each in enumerate(everyone) if each != everyone[0]), None):
            raise SharedError(_DIFFERS_BY_RANK.format("dataset" if sampler is None else "sampler's order", rank))

    def _compare_data(self, cursor: order.Cursor, digest: str) -> None:
        if digest == loading.UNREPEATABLE:
            raise ExactError(data_check.UNREPEATABLE)
        data_check.require_equal(self._job.gather("the first batch of a loader", digest), "a loader")
        if cursor.restored and cursor.data not in ("", digest):
            self._job.refuse(_OTHER_DATA)
        cursor.data = digest


class TrainingLoader(LoaderView):
    """Each iteration gives the steps of `epoch()` that have not been trained on. Reading ahead moves nothing."""

    def __init__(self, job: Job, source: Source, epoch: Callable[[], int], name: str, steps: int | None = None) -> None:
        super().__init__(source, steps if steps is not None else steps_of(source, job.engine.shards))
        self.engine, self.name, self._job, self._epoch = job.engine, name, job, epoch
        self.reader, self._most = GroupReader(job, source, trains=True), steps
        self.shards = self.reader.shards

    @property
    def cursor(self) -> order.Cursor:
        return self._job.cursor

    def shard_loop(self, step: Step) -> Iterator[Any]:
        return self.engine.shard_loop(step)

    def __iter__(self) -> Iterator[Step]:
        job, shards = self._job, self.engine.shards
        if job.cursor.epoch != self._epoch():
            self.engine.data_comparison.end_epoch(self.name, self.reader.has_read_all(job.cursor))
            job.cursor = order.Cursor(self._epoch(), moved=job.cursor.moved, restored=job.cursor.restored)
        sizes = f"{self.source.length() or '?'} micro-batches of {self.batch_size or '?'} samples"
        if job.cursor.position and job.cursor.sizes != sizes:
            raise ExactError(
                f"the checkpoint was saved in the middle of an epoch of {job.cursor.sizes}, and this loader has "
                f"{sizes}. Keep the dataset and the batch size for each device, or change them between epochs"
            )
        job.cursor.sizes = sizes
        left = None if self._most is None else max(self._most - job.steps_in_epoch(job.cursor), 0)
        for group in self.reader.read(job.cursor, self.name, islice(repeat(shards), left)):
            yield Step(self, group.info, group.batches)


def steps_of(source: Source, shards: int) -> int | None:
    length = source.length()
    return None if length is None else -(-length // shards)


class _Requests:
    """The sampler of a DataLoader that outlives an epoch, and so keeps its workers."""

    pending: Iterator[loading.LoadRequest] = iter(())

    def __iter__(self) -> Iterator[loading.LoadRequest]:
        return self.pending


def _unbatched(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])
