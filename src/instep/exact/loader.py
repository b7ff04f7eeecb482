"""`run.loader`: an epoch of steps, each of which is this rank's shards of one global batch."""

import sys
import warnings
from collections.abc import Iterator, Sized
from contextlib import suppress
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any, cast

from torch.utils.data import BatchSampler, IterableDataset, SubsetRandomSampler

from instep.exact import data_check, held_data, loading, order, tree
from instep.exact.cursors import Iteration
from instep.exact.engine import Engine
from instep.exact.errors import ExactError
from instep.exact.rng_streams import RngStreams
from instep.exact.step import BatchInfo, Step
from instep.library import control_flow, seeds
from instep.library.distribute import refuse_sharded

_OTHER_DATA = (
    "the state was saved in the middle of an epoch, and the data of [{}] is not what it was in that epoch. Build the "
    "dataset after instep.seed, sort what comes from a set, os.listdir or glob, and save with the state whatever an "
    "epoch's data is computed from"
)


class Loader:
    """Each iteration is the next epoch, or the rest of one that was left early or restored from a state."""

    def __init__(self, engine: Engine, dataset: Any, batch_size: int | None, name: str | None, **options: Any) -> None:
        self.engine, self.dataset, self.batch_size = engine, dataset, batch_size
        choices = {key: options.pop(key, None) for key in ("shuffle", "sampler", "batch_sampler", "drop_last")}
        self._order = _order(engine, dataset, batch_size, **choices)
        if isinstance(dataset, IterableDataset) and options.pop("num_workers", 0):
            warnings.warn(order.NO_WORKERS, stacklevel=3)
            options = {key: value for key, value in options.items() if key in ("collate_fn", "pin_memory")}
        self._source = next(
            each for each in (choices["batch_sampler"], choices["sampler"], dataset) if each is not None
        )
        made_at = control_flow.stack()
        self._identity = engine.cursors.names.identify(
            dataset, self._sizes() + _sampling_suffix(choices), name, made_at
        )
        self.data = loading.data_loader(dataset, _EpochRequests(self), engine.device, options)
        self.shards = cast(loading.Shards, self.data.dataset)
        self._data_check: loading.DataCheck | None = None  # of the latest iteration
        self._repeats = False  # whether loading has been seen to give the same twice
        engine.streams.mark(made_at, made_loader=True)

    @property
    def name(self) -> str:
        return self._identity.name

    @property
    def cursor(self) -> order.Cursor:
        return self.engine.cursors[self.name]

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next one: resume with `for epoch in range(loader.epoch, epochs)`."""
        if self.engine.streams.wants_marks:
            self.engine.streams.mark(control_flow.stack(), made_loader=False)
        self.cursor.epoch_was_read = True
        return self.cursor.epoch

    def __len__(self) -> int:
        """Steps in a whole epoch."""
        return len(self._order)

    def __iter__(self) -> Iterator[Step]:
        engine, stack = self.engine, control_flow.stack()
        engine.require_idle("a loader was started")
        loops = list(takewhile(lambda loop: not loop.holds(engine.origin), control_flow.loops_around(stack)))
        iteration = engine.cursors.begin(
            self._identity, self.dataset, loops, self._sizes(), self._length(), engine.step
        )
        if self._order.source_state and engine.cursors.loaded and loops and loops[0].holds(self._identity.made_at):
            self._order.source_state.lasts = id(self._source) in loops[0].unchanged(in_lists=False)
        pulled = control_flow.is_pulled(stack)
        iteration.top, problem = engine.streams.begin_loop(stack, next(iter(loops), None), pulled, self.dataset)
        engine.loop_entries.stop()
        if problem and engine.channel.rank == 0:  # other ranks may draw less than the one that saved
            with engine.channel.reporting_errors():
                engine.cursors.refuse(problem)
        return self._iterate(iteration, stack, bool(loops) and not pulled)

    def shard_loop(self, step: Step) -> Iterator[Any]:
        return self.engine.shard_loop(step)

    def _iterate(self, iteration: Iteration, made_at: control_flow.Stack, in_loop: bool) -> Iterator[Step]:
        engine, name, finalizing = self.engine, self.name, sys.is_finalizing
        engine.require_idle("a loader was started")
        if self.cursor is not iteration.cursor:  # a state was loaded between `iter()` and the first `next()`
            yield from self
            return
        stack = control_flow.stack()
        body = iteration.body = control_flow.consumer(stack)
        iteration.by_for = control_flow.is_in_for_statement(stack)
        iteration.per_epoch = in_loop and body is not None and not body.holds(made_at)
        engine.cursors.start(name, iteration)
        engine.callers.forget()
        cursor, epoch, from_start = self.cursor, self.cursor.epoch, not self.cursor.position
        try:
            yield from self._steps(iteration)
        except BaseException as error:
            if not finalizing() and iteration.status == "open":
                cut = isinstance(error, GeneratorExit) and control_flow.is_in_for_statement(control_flow.stack())
                iteration.status = "cut" if cut else "left"
                engine.streams.after_reseeding()
            raise
        finally:
            if iteration.status != "left":
                iteration.digest_now = None
        engine.data_comparison.end_epoch(
            name, from_start and isinstance(self._order, order.ComputedOrder) and not self._order.drops
        )
        engine.cursors.end(name, iteration)
        engine.end_resume()
        if cursor.epoch == epoch:
            cursor.next_epoch()

    def _steps(self, iteration: Iteration) -> Iterator[Step]:
        engine, cursor, counted = self.engine, iteration.cursor, iteration.cursor.counted
        with engine.channel.reporting_errors():
            fetched = iter(self.data)
        while True:
            with engine.channel.reporting_errors():
                item = next(fetched, None)
                if item and item[2]:
                    self._note_data(item[2], iteration)
            # A script that counts its steps would not have asked for another, had it not been resumed.
            if item is not None or not (cursor.resumed and cursor.stops_at_last):
                engine.streams.reseed("before", engine.step)
            if item is None:
                break
            step = engine.latest = Step(self, BatchInfo(*item[0]), item[1])
            iteration.given, iteration.status, engine.cursors.active = iteration.given + 1, "open", iteration
            yield step
            engine.require_idle("the next step was asked for")
            if step._failure:
                raise ExactError(step._failure)
            if self.cursor is not cursor:
                raise ExactError("a state was loaded inside the loop over a loader: leave the loop and start it again")
            step._count()
            if cursor.counted != (counted := counted + 1):
                raise ExactError(
                    f"another loop took steps from [{self.name}] while this one was open, so some samples would be "
                    "repeated and others skipped: give that loop a loader of its own, with another name="
                )

    def _note_data(self, digest: str, iteration: Iteration) -> None:
        cursor = iteration.cursor
        if digest == loading.UNREPEATABLE:
            raise ExactError(data_check.UNREPEATABLE)
        if self.engine.cursors.loaded and cursor.position and cursor.data not in ("", digest):
            self.engine.cursors.refuse(_OTHER_DATA.format(self.name))
        cursor.data, self._repeats = digest, True
        if self._data_check and not self.data.num_workers:
            iteration.digest_now = partial(
                _digest, self.shards, self._data_check._replace(twice=False), self.engine.streams
            )
        else:  # workers hold the dataset as it was, and this process may never have opened its files
            iteration.digest_now = lambda: digest

    def _sizes(self) -> str:
        length = len(self.dataset) if isinstance(self.dataset, Sized) else "?"
        return f"{length} samples in batches of {self.batch_size or '?'}"

    def _length(self) -> int | None:
        try:
            return len(self)
        except TypeError:
            return None

    def requests(self) -> Iterator[loading.LoadRequest]:
        engine, epoch = self.engine, self.cursor.epoch
        key: seeds.Key = (engine.seed, self.name)
        name, comparison, is_stream = self.name, engine.data_comparison, isinstance(self.dataset, IterableDataset)
        if engine.compare_data and not is_stream:
            comparison.note(
                name, self.dataset, self.shards.collate, len(self.dataset) if isinstance(self.dataset, Sized) else 0
            )
        compares_samples = engine.compare_data and is_stream and engine.channel.size > 1
        checks_data = engine.compare_data and (self.cursor.restored or not self.cursor.position)
        for position, (batch, digest) in enumerate(self._order.batches(self.cursor, key), self.cursor.position):
            sizes, parts = split_batch(
                len(batch), self.batch_size, engine.shards, engine.channel.rank, engine.channel.hosts
            )
            *own, other = [((*key, "load", epoch, position, shard), batch[part]) for shard, part in parts]
            label = BatchInfo(position, digest, sizes, other, parts[-1][0])
            if comparison.may_compare(name):
                every = enumerate(tree.split(len(batch), len(sizes)))
                label = label._replace(
                    pieces=[((*key, "load", epoch, position, shard), batch[part]) for shard, part in every]
                )
            elif compares_samples:
                label = label._replace(content=held_data.digest(batch)[: data_check.DIGITS])
            check = self._make_data_check(key, epoch) if checks_data else None
            yield loading.LoadRequest(label, own, check, comparison.compares(name))
            checks_data = False

    def _make_data_check(self, key: seeds.Key, epoch: int) -> loading.DataCheck | None:
        """The first shards of the epoch, whichever rank they belong to."""
        batch, self._data_check = self._order.first(self.cursor, key), None
        if batch:
            parts = tree.split(len(batch), shard_count(len(batch), self.batch_size, self.engine.shards))
            first = enumerate(part for part in parts if part.start < data_check.SAMPLES)
            pieces = [((*key, "load", epoch, 0, shard), batch[part]) for shard, part in first]
            self._data_check = loading.DataCheck(
                pieces, isinstance(self._order, order.ComputedOrder), twice=not self._repeats
            )
        return self._data_check


def _digest(shards: loading.Shards, check: loading.DataCheck, streams: RngStreams) -> str:
    with streams.untouched(), suppress(Exception):  # saving must not fail for a dataset that the script has closed
        return shards.digest(check)
    return ""


class _EpochRequests:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[loading.LoadRequest]:
        return self._loader.requests()

    def __len__(self) -> int:
        return len(self._loader)


@lru_cache(maxsize=64)
def split_batch(
    samples: int, batch_size: int | None, shards: int, rank: int, hosts: tree.Hosts
) -> tuple[list[int], list[tuple[int, slice]]]:
    """Every shard's size, and the places in the batch of this rank's shards, followed by the next rank's first."""
    parts = tree.split(samples, shard_count(samples, batch_size, shards))
    moves = tree.plan(len(parts), hosts).moves
    spare = next(each[0] for each in moves[rank + 1 :] + moves if each)
    return [part.stop - part.start for part in parts], [
        (move.shard, parts[move.shard]) for move in (*moves[rank], spare)
    ]


def _sampling_suffix(choices: dict[str, Any]) -> str:
    """What tells apart loaders on one dataset. Other samplers' lengths may vary by epoch or by rank."""
    sampler = choices["sampler"]
    if type(sampler) in (SubsetRandomSampler, range, list):
        return f", {len(sampler)} of them"
    return ", sampled" if sampler is not None else ", shuffled" * bool(choices["shuffle"])


def shard_count(samples: int, batch_size: int | None, shards: int) -> int:
    """A short last batch gets fewer shards and not smaller ones, which BatchNorm could not take."""
    return min(samples, -(-samples * shards // max(batch_size or samples, samples)))


def require_batch_size(batch_size: object) -> int:
    if not isinstance(batch_size, int) or isinstance(batch_size, bool) or batch_size < 1:
        raise ValueError(f"batch_size is that of the global batch, and must be a positive integer, not {batch_size!r}")
    return batch_size


def _order(
    engine: Engine, dataset: Any, batch_size: Any, shuffle: Any, sampler: Any, batch_sampler: Any, drop_last: Any
) -> order.ComputedOrder | order.SamplerOrder | order.IterableOrder:
    refuse_sharded(sampler if batch_sampler is None else batch_sampler, "run.loader")
    if isinstance(dataset, IterableDataset):
        if shuffle or sampler is not None or batch_sampler is not None:
            raise ValueError("an IterableDataset has its own order: leave out shuffle, sampler and batch_sampler")
        return order.IterableOrder(
            dataset, require_batch_size(batch_size), bool(drop_last), engine.device, engine.cursors.refuse
        )
    if batch_sampler is not None:
        if batch_size is not None or shuffle or sampler is not None or drop_last:
            raise ValueError("batch_sampler excludes batch_size, shuffle, sampler and drop_last")
        return order.SamplerOrder(batch_sampler, dataset, engine.channel, engine.cursors.refuse)
    if sampler is None:
        return order.ComputedOrder(dataset, require_batch_size(batch_size), bool(shuffle), bool(drop_last))
    if shuffle:
        raise ValueError("sampler excludes shuffle")
    batches = BatchSampler(sampler, require_batch_size(batch_size), bool(drop_last))
    return order.SamplerOrder(batches, dataset, engine.channel, engine.cursors.refuse)
