"""Any sampler, iterated once and split among the ranks."""

import operator
import pickle
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler, WeightedRandomSampler

from instep.library import arrival, generators, ranks, seeds
from instep.library.errors import ExactError
from instep.library.rng_state import RngState
from instep.torch_compat import training as internals

_SAMPLES_A_MESSAGE = 8192  # for each rank
_MESSAGE_BYTES = 6 * _SAMPLES_A_MESSAGE  # a pickled index takes 5; a longer share follows in a message of its own
_SIZE_BYTES = 8
# These have decided a whole epoch by its first item, so drawing further ahead changes nothing, and saves messages.
_DECIDED_AT_ONCE = RandomSampler, SequentialSampler, WeightedRandomSampler
_AHEAD = 8  # times as many samples, in each message of theirs but the first
_READ_ALONE = (
    "not all ranks took part in this loop over instep.distribute: {}, or this one reads the loader alone. For that, "
    "build a loader on the sampler itself"
)


def distribute(
    sampler: Iterable[Any], *, seed: int = 0, drop_last: bool = False, pad: bool = True, group: ranks.Group = None
) -> "Distributed":
    """Draw a sampler or batch sampler of the whole dataset on rank 0, and give its items to the ranks in turn.

    All ranks get as many items: the last round is filled from the epoch's start, or left out with `drop_last`.
    `pad=False` leaves it uneven, for evaluation. All ranks must iterate the result together.
    """
    refuse_sharded(sampler, "instep.distribute")
    return Distributed(sampler, operator.index(seed), drop_last, pad, group)


class Distributed(DistributedSampler[Any]):
    """A `DistributedSampler` by type, so that frameworks do not shard it a second time."""

    def __init__(self, sampler: Iterable[Any], seed: int, drop_last: bool, pad: bool, group: ranks.Group) -> None:
        self.source, self.seed, self.drop_last, self.pad, self.group = sampler, seed, drop_last, pad, group
        self.epoch = 0  # of the next iteration
        self._source_epoch = getattr(sampler, "epoch", None)
        arrival.expect(self)

    @property
    def rank(self) -> int:  # type: ignore[override]
        return dist.get_rank(self.group) if self.group else ranks.rank()

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return dist.get_world_size(self.group) if self.group else ranks.world_size()

    def __len__(self) -> int:
        rounds, left = divmod(len(self.source), self.num_replicas)  # type: ignore[arg-type]
        return rounds + (not self.drop_last and left > (0 if self.pad else self.rank))

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._shares())

    def _shares(self) -> Iterator[list[Any]]:
        alone = ranks.alone("instep.distribute", self.group)
        refuse_second_division(self, "instep.distribute")
        if not alone and (absent := arrival.absent_rank(self.group)) is not None:
            raise ExactError(
                _READ_ALONE.format(f"rank {absent} waits in a later collective, so it has left out the loop")
            )
        rounds = self._rounds(self._begin_epoch())
        last = False
        while not last:
            items, last = next(rounds)[0] if alone else self._receive(rounds)
            yield items

    def _begin_epoch(self) -> int:
        if (chosen := getattr(self.source, "epoch", None)) != self._source_epoch and isinstance(chosen, int):
            self.epoch = max(self.epoch, chosen)  # the script calls set_epoch on the sampler inside
        epoch, self.epoch = self.epoch, self.epoch + 1
        set_epoch(self.source, epoch)
        self._source_epoch = getattr(self.source, "epoch", None)
        return epoch

    def _receive(self, rounds: Iterator[list[Any]]) -> tuple[list[Any], bool]:
        shares, failure = None, None
        if self.rank == 0:
            try:
                shares = next(rounds)
            except Exception as error:
                shares, failure = [f"{type(error).__name__}: {error}"] * self.num_replicas, error
        try:
            share = _scatter(shares, self.group)
        except RuntimeError as error:
            raise ExactError(_READ_ALONE.format("one has ended")) from error
        if isinstance(share, str):
            raise failure or RuntimeError(f"the sampler failed on rank 0 with {share}")
        return share

    def _rounds(self, epoch: int) -> Iterator[list[tuple[list[Any], bool]]]:
        """For each message, every rank's items and whether they are the last."""
        first: list[Any] = []
        # A RandomSampler goes on drawing from a generator of the script's, with replacement or beyond one pass.
        is_decided = type(self.source) in _DECIDED_AT_ONCE and (
            type(self.source) is not RandomSampler or self.source.generator is None
        )
        # After its last item, a RandomSampler would shuffle once more.
        source = islice(self.source, len(self.source)) if is_decided else self.source  # type: ignore[arg-type]
        replicas, draw = self.num_replicas, SamplerDraw(source, (self.seed, "draw", epoch), {})
        while not draw.finished:
            items = draw.take(
                _SAMPLES_A_MESSAGE * replicas * (_AHEAD if first and is_decided else 1), multiple=replicas
            )
            first = first or items[:replicas]
            if self.drop_last:
                del items[len(items) - len(items) % replicas :]
            elif self.pad:
                items += islice(cycle(first), -len(items) % replicas)
            yield [(items[rank::replicas], draw.finished) for rank in range(replicas)]


def _scatter(shares: list[Any] | None, group: ranks.Group) -> Any:
    """Rank 0's `shares`, in one collective if they fit, where `scatter_object_list` takes three."""
    packed = [b"", *(pickle.dumps(each, pickle.HIGHEST_PROTOCOL) for each in shares[1:])] if shares else []
    size = max(map(len, packed), default=0)
    first = [size.to_bytes(_SIZE_BYTES) + each * (size <= _MESSAGE_BYTES) for each in packed]
    received = _scatter_bytes(first, _SIZE_BYTES + _MESSAGE_BYTES, group)
    size, message = int.from_bytes(received[:_SIZE_BYTES]), received[_SIZE_BYTES:]
    if size > _MESSAGE_BYTES:
        message = _scatter_bytes(packed, size, group)
    return shares[0] if shares else pickle.loads(message)  # a pickle ends by itself


def _scatter_bytes(messages: list[bytes], size: int, group: ranks.Group) -> memoryview:
    own, rows = torch.empty(size, dtype=torch.uint8, device=ranks.communication_device(group)), None
    if messages:
        table = bytearray().join(each.ljust(size, b"\0") for each in messages)
        rows = list(torch.frombuffer(table, dtype=torch.uint8).to(own.device).view(len(messages), size))
    dist.scatter(own, rows, group=group, group_src=0)
    return own.cpu().numpy().data


class SamplerDraw:
    """One iteration of a sampler, on random streams of its own.

    Only one rank draws. On the script's streams, that would make ranks diverge whose streams are meant to be equal.
    """

    def __init__(self, sampler: Iterable[Any], key: seeds.Key, owned: generators.Named) -> None:
        self._sampler, self._key, self._owned = sampler, key, owned
        self._items: Iterator[Any] | None = None
        self._streams: RngState | None = None
        self.finished = False

    def take(self, samples: int, multiple: int = 1) -> list[Any]:
        """Items until they hold that many samples and their number is a multiple, or until the sampler ends."""
        with RngState.capture(devices=False):
            if self._streams:
                self._streams.restore()
            else:
                seeds.reseed(self._key, self._owned)
            items = self._take(samples, multiple)
            self._streams = RngState.capture(devices=False)
        return items

    def _take(self, samples: int, multiple: int) -> list[Any]:
        if self._items is None:
            self._items = iter(self._sampler)
        items: list[Any] = []
        for item in self._items:
            items.append(item := _plain(item))
            if type(item) is int and len(items) == 1:  # single indices, which need no look at each
                wanted = samples + -samples % multiple
                items += islice(self._items, wanted - 1)
                self.finished = len(items) < wanted
                return items if _are_indices(items) else _plain(items)
            samples -= len(item) or 1 if type(item) is list else 1
            if samples <= 0 and len(items) % multiple == 0:
                return items
        self.finished = True
        return items


def _plain(item: Any) -> Any:
    """A copy, since samplers reuse their lists, and without tensors, which would be sent with their whole storage."""
    if type(item) is list and _are_indices(item):
        return item.copy()
    if isinstance(item, (torch.Tensor, np.ndarray, np.generic)):
        return item.tolist()
    return [_plain(each) for each in item] if isinstance(item, list) else item


def _are_indices(items: list[Any]) -> bool:
    """Whether all are Python's integers, which their sum shows sooner than a look at each."""
    if items and type(items[0]) is type(items[-1]) is int:
        with suppress(TypeError, OverflowError, RuntimeError, ValueError):
            return type(sum(items)) is int
    return False


def set_epoch(sampler: object, epoch: int) -> None:
    for each in (sampler, getattr(sampler, "sampler", None)):
        if each is not None and hasattr(each, "set_epoch"):
            each.set_epoch(epoch)
            return


def refuse_sharded(sampler: object, caller: str) -> None:
    for each in (sampler, getattr(sampler, "sampler", None)):
        if isinstance(each, DistributedSampler) and each.num_replicas > 1:
            raise ValueError(
                f"{caller} splits a sampler of the whole dataset among the ranks, but this {type(each).__name__} "
                "holds only one rank's shard, so the rest would never be used: pass a sampler that ignores the ranks"
            )


def refuse_second_division(sampler: DistributedSampler[Any], name: str) -> None:
    if sampler.num_replicas > 1 and internals.accelerate_divides():
        raise ExactError(
            f"{name} gives this rank its shard, and Accelerate divides that again, so most samples would never be "
            "used: do not `prepare` this loader, or give it a sampler that ignores the ranks"
        )
