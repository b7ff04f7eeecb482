"""An epoch's global batches, which are the same on every rank, and how far a loader has come in them."""

import base64
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Self

import msgspec
import numpy as np
import torch
from torch.utils import data
from xxhash import xxh3_64_hexdigest

from instep.exact.control_channel import ControlChannel
from instep.exact.errors import SharedError
from instep.exact.source_state import Moved, SourceState
from instep.library import generators, seeds
from instep.library.distribute import SamplerDraw, set_epoch
from instep.library.fingerprint import fingerprint
from instep.library.permutation import Permutation
from instep.library.sampler import Sampler

_WHOLE_EPOCH = 1 << 20  # samples; a longer epoch is streamed
_BLOCK = 8192
NO_WORKERS = "workers would change an IterableDataset's order, so the rank reads it itself"
_SEEDED = {
    *(data.BatchSampler, data.DistributedSampler, data.RandomSampler, data.SequentialSampler),
    *(data.SubsetRandomSampler, data.WeightedRandomSampler, Sampler, range),
}

Batches = Iterator[tuple[list[Any], str]]  # each batch, and a digest of the epoch up to and including it


@dataclass
class Cursor:
    epoch: int = 0
    position: int = 0  # finished steps of this epoch
    digest: str = ""
    saved_rest: str = ""
    sizes: str = ""  # of the dataset and the batch in this epoch
    data: str = ""  # a digest of the dataset in this epoch
    continued: bool = False  # whether the script has ever left a loop over it and started another
    stops_at_last: bool = False  # whether it has left one at the last step, so that the loop did not run out
    moved: Moved = field(default_factory=dict)  # of the sampler or the stream
    drawn: list[list[int]] | None = None  # the epoch, if a sampler drew it whole
    restored: bool = False  # and has not moved since
    resumed: bool = False  # whether this epoch began before the state was saved
    epoch_was_read: bool = False  # by the script, since the state was loaded
    counted: int = 0  # steps in this process, of any epoch

    @classmethod
    def from_state(cls, state: list[Any], compare_data: bool) -> Self:
        cursor = cls(*state)
        return replace(cursor, restored=True, resumed=bool(cursor.position), data=cursor.data * compare_data)

    def next_epoch(self) -> None:
        self.epoch, self.position, self.digest, self.saved_rest, self.drawn = self.epoch + 1, 0, "", "", None
        self.data, self.restored, self.resumed = "", False, False

    def state(self) -> list[Any]:
        rest = self.saved_rest
        if self.drawn is not None and self.position:
            rest = base64.b64encode(zlib.compress(msgspec.json.encode(self.drawn[self.position :]), 1)).decode()
        data = self.data * bool(self.position)
        rare = [self.continued, self.stops_at_last, self.moved]
        return [self.epoch, self.position, self.digest, rest, self.sizes, data, *rare * any(rare)]

    def rest(self) -> list[list[int]]:
        return msgspec.json.decode(zlib.decompress(base64.b64decode(self.saved_rest)))


class ComputedOrder:
    """In order or shuffled. Any rank computes any batch, so nothing is sent or stored."""

    source_state = None

    def __init__(self, dataset: Sized, batch_size: int, shuffle: bool, drop_last: bool) -> None:
        self._dataset, self._size, self._shuffle, self._drop_last = dataset, batch_size, shuffle, drop_last

    def __len__(self) -> int:
        return _steps(len(self._dataset), self._size, self._drop_last)

    @property
    def drops(self) -> bool:
        return len(self) * self._size < len(self._dataset)

    def first(self, cursor: Cursor, key: seeds.Key) -> list[Any]:
        """The epoch's first batch."""
        return next(self.batches(Cursor(cursor.epoch), key))[0]

    def batches(self, cursor: Cursor, key: seeds.Key) -> Batches:
        samples = len(self._dataset)  # it may have grown since the last epoch
        order = Permutation(samples, (*key, "order", cursor.epoch)) if self._shuffle else None
        start, count, end = cursor.position * self._size, self._size, min(len(self) * self._size, samples)
        while start < end:
            positions = np.arange(start, min(start + count, end))
            indices = (order.at(positions) if order else positions).tolist()
            for offset in range(0, len(indices), self._size):
                yield indices[offset : offset + self._size], ""
            start, count = start + count, max(_BLOCK // self._size, 1) * self._size


class SamplerOrder:
    """A batch sampler's batches. Rank 0 draws them for all, so it need not follow any seed."""

    def __init__(
        self, sampler: Iterable[list[Any]], dataset: object, channel: ControlChannel, refuse: Callable[[str], None]
    ) -> None:
        self._sampler, self._channel = sampler, channel
        self._owned = generators.held_by(sampler)
        self._first: list[Any] = []
        self._inner = getattr(sampler, "sampler", sampler)
        is_torchs = {type(sampler), type(self._inner)} <= _SEEDED  # those follow the seed, and keep nothing
        self.source_state = None if is_torchs else SourceState(sampler, dataset, refuse)

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def first(self, cursor: Cursor, key: seeds.Key) -> list[Any]:
        """After `batches`: the epoch's first batch, if the sampler drew the same as before."""
        return self._first

    def batches(self, cursor: Cursor, key: seeds.Key) -> Batches:
        set_epoch(self._sampler, cursor.epoch)
        draw = SamplerDraw(self._sampler, (*key, "draw", cursor.epoch), self._owned)
        if self.source_state and self._is_drawn(self.source_state, cursor, key):
            cursor.drawn, self._first = [[]] * cursor.position + cursor.rest(), []
            return _digested(cursor.drawn[cursor.position :], cursor.digest)
        # An order that may not come again is kept for the state.
        kept = isinstance(self._inner, Sized) and self.source_state is not None
        first, whole = self._block(draw, cursor, _WHOLE_EPOCH if kept else _BLOCK)
        self._first = first[0] if first else []
        if not (kept and whole and all(type(index) is int for batch in first for index in batch)):
            return _resumed(self._stream(draw, cursor, first, whole), cursor)
        if cursor.drawn is None and cursor.saved_rest and (rest := cursor.rest()) != first[cursor.position :]:
            warnings.warn(
                "the sampler does not follow the run's seed and set_epoch, so it gave a different order than before. "
                "This epoch continues in the saved order; later ones will differ from those of an uninterrupted run",
                stacklevel=1,
            )
            first, self._first = [[]] * cursor.position + rest, []
        if cursor.drawn is None or not cursor.position:
            cursor.drawn = first
        return _digested(cursor.drawn[cursor.position :], cursor.digest)

    def _is_drawn(self, source_state: SourceState, cursor: Cursor, key: seeds.Key) -> bool:
        """Whether the script has restored its sampler to a state from after the draw of this epoch."""
        if self._channel.rank == 0:
            source_state.begin()
        if not (cursor.restored and cursor.moved):
            return False
        if self._channel.rank == 0 and cursor.epoch:
            source_state.require_saved(cursor.moved, key, _WHOLE_EPOCH)
        self._channel.synchronize(f"resuming a sampler in epoch {cursor.epoch}")
        return self._channel.share(bool(cursor.saved_rest) and source_state.is_restored(cursor.moved))

    def _stream(self, draw: SamplerDraw, cursor: Cursor, block: list[list[Any]], last: bool) -> Iterator[list[Any]]:
        yield from block
        while not last:
            block, last = self._block(draw, cursor, _BLOCK)
            yield from block

    def _block(self, draw: SamplerDraw, cursor: Cursor, samples: int) -> tuple[list[list[Any]], bool]:
        batches = [list(batch) for batch in draw.take(samples) if len(batch)] if self._channel.rank == 0 else []
        moved = self.source_state.end(cursor.moved) if self.source_state and draw.finished else cursor.moved
        self._channel.synchronize(f"drawing from a sampler for epoch {cursor.epoch}")
        batches, finished, cursor.moved = self._channel.share((batches, draw.finished, moved))
        return batches, finished


class IterableOrder:
    """An IterableDataset's samples. Every rank reads them all and keeps its shards; digests show if they differ."""

    def __init__(
        self,
        dataset: Iterable[Any],
        batch_size: int,
        drop_last: bool,
        device: torch.device,
        refuse: Callable[[str], None],
    ) -> None:
        self._dataset, self._size, self._drop_last, self._device = dataset, batch_size, drop_last, device
        self._owned = generators.used_by(dataset)
        self.source_state = SourceState(dataset, dataset, refuse)

    def __len__(self) -> int:
        return _steps(len(self._dataset), self._size, self._drop_last)  # type: ignore[arg-type]

    def first(self, cursor: Cursor, key: seeds.Key) -> list[Any]:
        """None to load again: each step's digest stands for the data."""
        return []

    def batches(self, cursor: Cursor, key: seeds.Key) -> Batches:
        set_epoch(self._dataset, cursor.epoch)
        self.source_state.begin()
        if cursor.restored and cursor.epoch:
            self.source_state.require_saved(cursor.moved, key, _BLOCK)
        return _resumed(self._read((*key, "stream", cursor.epoch), cursor), cursor)

    def _read(self, key: seeds.Key, cursor: Cursor) -> Iterator[list[Any]]:
        seeds.reseed(key, self._owned, self._device)
        samples, position = iter(self._dataset), 0
        while (batch := list(islice(samples, self._size))) and not (self._drop_last and len(batch) < self._size):
            if not position:  # a trainer that knows the length does not read on to the end
                cursor.moved = self.source_state.end(cursor.moved)
            yield batch
            seeds.reseed((*key, position := position + 1), self._owned, self._device)
        cursor.moved = self.source_state.end(cursor.moved)


def _steps(samples: int, batch_size: int, drop_last: bool) -> int:
    steps, left = divmod(samples, batch_size)
    return steps + (left > 0 and not drop_last)


def _resumed(batches: Iterable[list[Any]], cursor: Cursor) -> Batches:
    """Read up to the cursor again, which must give what it gave before."""
    digested, reached = _digested(batches, ""), ""
    for _, digest in islice(digested, cursor.position):
        reached = digest
    if reached != cursor.digest:
        raise SharedError(
            f"cannot resume from step {cursor.position} of epoch {cursor.epoch}: the data now comes in a different "
            "order, so some samples would be repeated and others skipped. Let it shuffle with torch's, numpy's or "
            "Python's global generator, or save between epochs"
        )
    yield from digested


def _digested(batches: Iterable[list[Any]], digest: str) -> Batches:
    for batch in batches:
        content = ""
        with suppress(TypeError):  # a sample of an unknown type adds nothing
            content = repr(batch) if type(batch[0]) is int else fingerprint(batch[0], batch[-1])
        yield batch, (digest := xxh3_64_hexdigest((digest + content).encode()))
