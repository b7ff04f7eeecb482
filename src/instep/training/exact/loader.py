"""`run.loader`: an epoch of steps, each of which is this rank's shards of one global batch."""

import warnings
from collections.abc import Iterator, Sized
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, IterableDataset, SubsetRandomSampler

from instep.training import seeds
from instep.training.distribute import refuse_sharded
from instep.training.exact import loading, order, tree
from instep.training.exact.errors import ExactError

if TYPE_CHECKING:
    from instep.training.exact.engine import Engine


class Label(NamedTuple):
    """What a rank knows of a global batch besides its own shards."""

    position: int
    digest: str
    sizes: list[int]  # of every shard
    spare: loading.Piece  # another rank's shard, for `run.verify`
    spare_shard: int


class Step:
    """Iterate it to get this rank's shards, of which there may be none. When that loop ends, gradients are global.

    Iterating it again is another sweep over the same shards with a gradient of its own, as a GAN needs.
    """

    def __init__(self, loader: "Loader", label: Label, batches: list[Any]) -> None:
        self.epoch, self.position = loader.epoch, label.position
        self.samples = sum(label.sizes)  # of the global batch
        self.shard: int | None = None  # the one that is running
        self.verifying = False  # whether that one is being recomputed for `run.verify`, and counts for nothing
        self._loader, self._label, self._batches = loader, label, batches
        self._number: int | None = None  # in the whole run
        self._sweeps = 0
        self._totals: tuple[float | Tensor, float | Tensor] | None = None
        self._failure: str | None = None

    def __iter__(self) -> Iterator[Any]:
        return self._loader.engine.sweep(self)

    @property
    def loss(self) -> Tensor:
        """The weighted mean of the latest sweep's losses over the global batch. The same on all ranks."""
        total, weight = self._finished()
        return (total / weight).to(self._loader.engine.loss_dtype)

    @property
    def weight(self) -> Tensor:
        """The sum of their weights."""
        return self._finished()[1]

    def _finished(self) -> tuple[Tensor, Tensor]:
        if self._totals is None:
            raise ExactError(self._failure or "a step's loss is known only after the loop over its shards has ended")
        total, weight = (torch.as_tensor(each, device=self._loader.engine.device) for each in self._totals)
        return total, weight

    def _count(self) -> None:
        """From here on, a saved state goes on after this step."""
        if self._number is None:
            engine, cursor = self._loader.engine, self._loader.cursor
            self._number, engine.step = engine.step, engine.step + 1
            cursor.counted += 1
            if cursor.epoch == self.epoch:
                cursor.position, cursor.digest = self.position + 1, self._label.digest


class Loader:
    """Each iteration is the next epoch, or the rest of one that was left early or restored from a state."""

    def __init__(
        self, engine: "Engine", dataset: Any, batch_size: int | None, name: str | None, **options: Any
    ) -> None:
        self.engine, self.dataset, self.batch_size = engine, dataset, batch_size
        choices = {key: options.pop(key, None) for key in ("shuffle", "sampler", "batch_sampler", "drop_last")}
        self._order = _order(engine, dataset, batch_size, **choices)
        if isinstance(dataset, IterableDataset) and options.pop("num_workers", 0):
            warnings.warn("workers would change an IterableDataset's order, so the rank reads it itself", stacklevel=3)
            options = {key: value for key, value in options.items() if key in ("collate_fn", "pin_memory")}
        self._claim = engine.cursors.claim(dataset, self._sizes() + _manner(choices), name)
        self.data = loading.data_loader(dataset, _Jobs(self), engine.device, options)

    @property
    def name(self) -> str:
        return self._claim.name

    @property
    def cursor(self) -> order.Cursor:
        return self.engine.cursors[self.name]

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next one: resume with `for epoch in range(loader.epoch, epochs)`."""
        return self.cursor.epoch

    def __len__(self) -> int:
        """Steps in a whole epoch."""
        return len(self._order)

    def __iter__(self) -> Iterator[Step]:
        engine = self.engine
        engine.require_idle("a loader was started")
        engine.cursors.begin(self._claim, self._sizes(), self._steps())
        engine.callers.forget()
        cursor, epoch, counted = self.cursor, self.epoch, self.cursor.counted
        with engine.link.telling():
            fetched = iter(self.data)
        while True:
            with engine.link.telling():
                item = next(fetched, None)
            engine.reseed("before", engine.step)
            if item is None:
                break
            step = engine.latest = Step(self, Label(*item[0]), item[1])
            yield step
            engine.require_idle("the next step was asked for")
            if step._failure:
                raise ExactError(step._failure)
            if self.cursor is not cursor:
                raise ExactError("a state was loaded inside the loop over a loader: leave the loop and start it again")
            step._count()
            if cursor.counted != (counted := counted + 1):
                raise ExactError(
                    f"another loop took steps from [{self.name}] while this one was open, so samples would repeat and "
                    "go missing: give that loop a loader of its own, with another name="
                )
        if cursor.epoch == epoch:
            cursor.next_epoch()

    def _sizes(self) -> str:
        length = len(self.dataset) if isinstance(self.dataset, Sized) else "?"
        return f"{length} samples in batches of {self.batch_size or '?'}"

    def _steps(self) -> int | None:
        try:
            return len(self)
        except TypeError:
            return None

    def jobs(self) -> Iterator[loading.Job]:
        engine, epoch = self.engine, self.cursor.epoch
        key: seeds.Key = (engine.seed, self.name)
        for position, (batch, digest) in enumerate(self._order.batches(self.cursor, key), self.cursor.position):
            sizes, parts = _cut(len(batch), self.batch_size, engine.shards, engine.link.rank, engine.link.size)
            *own, other = [((*key, "load", epoch, position, shard), batch[part]) for shard, part in parts]
            yield loading.Job(Label(position, digest, sizes, other, parts[-1][0]), own)


class _Jobs:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[loading.Job]:
        return self._loader.jobs()

    def __len__(self) -> int:
        return len(self._loader)


@lru_cache(maxsize=64)
def _cut(
    samples: int, batch_size: int | None, shards: int, rank: int, ranks: int
) -> tuple[list[int], list[tuple[int, slice]]]:
    """Every shard's size, and the places in the batch of this rank's shards, followed by the next rank's first."""
    parts = tree.split(samples, shard_count(samples, batch_size, shards))
    moves = tree.plan(len(parts), ranks).moves
    spare = next(each[0] for each in moves[rank + 1 :] + moves if each)
    return [part.stop - part.start for part in parts], [
        (move.shard, parts[move.shard]) for move in (*moves[rank], spare)
    ]


def _manner(choices: dict[str, Any]) -> str:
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
    engine: "Engine", dataset: Any, batch_size: Any, shuffle: Any, sampler: Any, batch_sampler: Any, drop_last: Any
) -> order.Computed | order.Drawn | order.Streamed:
    refuse_sharded(sampler if batch_sampler is None else batch_sampler, "run.loader")
    if isinstance(dataset, IterableDataset):
        if shuffle or sampler is not None or batch_sampler is not None:
            raise ValueError("an IterableDataset has its own order: leave out shuffle, sampler and batch_sampler")
        return order.Streamed(dataset, require_batch_size(batch_size), bool(drop_last), engine.device)
    if batch_sampler is not None:
        if batch_size is not None or shuffle or sampler is not None or drop_last:
            raise ValueError("batch_sampler excludes batch_size, shuffle, sampler and drop_last")
        return order.Drawn(batch_sampler, engine.link)
    if sampler is None:
        return order.Computed(dataset, require_batch_size(batch_size), bool(shuffle), bool(drop_last))
    if shuffle:
        raise ValueError("sampler excludes shuffle")
    return order.Drawn(BatchSampler(sampler, require_batch_size(batch_size), bool(drop_last)), engine.link)
