"""Summing the ranks' slots. Each rank sums one slice of every bucket, in the tree's order, and hands it to all.

The transport only moves bytes, so shared memory, gloo and NCCL give the same bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from instep.exact.control_channel import ControlChannel
from instep.exact.pool import Pool
from instep.exact.tree import ReductionPlan, split

_BLOCK = 256 << 10  # bytes that stay in a core's cache from the first addition to the last copy
_SMALL = 512 << 10  # up to this many bytes in all, a second round of messages costs more than every rank summing all


def sum_in_memory(pool: Pool, bucket: int, plan: ReductionPlan, rank: int, scale: float) -> None:
    """Do this rank's part. The result is whole after a barrier."""
    if (plan.shards, bucket) not in pool.blocks:
        pool.blocks[plan.shards, bucket] = list(_blocks(pool, bucket, plan, rank))
    for parts, copies in pool.blocks[plan.shards, bucket]:
        total = plan.fold(parts)
        if scale != 1:
            total.mul_(scale)
        for copy in copies:
            copy.copy_(total)


def _blocks(pool: Pool, bucket: int, plan: ReductionPlan, rank: int) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    assert pool.everyone
    own = _slices(pool, bucket, len(pool.everyone))[rank]
    size = _BLOCK // pool.flats[0].element_size()
    for start in range(own.start, own.stop, size):
        block = slice(start, min(start + size, own.stop))
        parts = [pool.everyone[holder][slot][block] for holder, slot in plan.sources]
        yield parts, [flats[0][block] for flats in pool.everyone[1:]]


def _slices(pool: Pool, bucket: int, ranks: int) -> list[slice]:
    start, unit = pool.buckets[bucket].start, pool.unit
    parts = split(len(pool.buckets[bucket]) // unit, ranks)
    return [slice(start + part.start * unit, start + part.stop * unit) for part in parts]


class _Round(NamedTuple):
    """A bucket whose parts are on their way here."""

    pool: Pool
    plan: ReductionPlan
    slices: list[slice]
    parts: list[Tensor]
    requests: list[Any]


class P2PReduction:
    """The sum over send and recv. One bucket travels while the one before is summed.

    On a GPU all of it is queued on a stream of its own, and the host never waits. All ranks must start the same
    buckets in the same order.
    """

    def __init__(self, channel: ControlChannel, device: torch.device) -> None:
        self._channel, self._device = channel, device
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._scratch = [torch.empty(0, dtype=torch.uint8, device=device)] * 2
        self._arriving: _Round | None = None
        self._results: list[Any] = []

    def start(self, pool: Pool, bucket: int, plan: ReductionPlan) -> None:
        """Sum a bucket, once the work queued so far has filled it."""
        if self._channel.size > 1:
            with self._on_side_stream():
                earlier, self._arriving = self._arriving, self._scatter(pool, bucket, plan)
                if earlier:
                    self._sum(earlier)

    def finish(self) -> None:
        if not (self._arriving or self._results):
            return
        with self._on_side_stream():
            if self._arriving:
                self._sum(self._arriving)
            for request in self._results:
                request.wait()
        self._arriving, self._results = None, []
        if self._stream:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            yield

    def _scatter(self, pool: Pool, bucket: int, plan: ReductionPlan) -> _Round:
        rank, whole = self._channel.rank, pool.buckets[bucket]
        slices = _slices(pool, bucket, self._channel.size)
        if len(whole) * pool.flats[0].element_size() * max(len(plan.sources) - 1, 1) <= _SMALL:
            slices = [slice(whole.start, whole.stop)] * self._channel.size
        own = slices[rank]
        spare = iter(self._spare(len(plan.sources) - plan.slots[rank], pool.flats[0][own]))
        parts = [pool.flats[slot][own] if holder == rank else next(spare) for holder, slot in plan.sources]
        receives = [(part, holder) for part, (holder, _) in zip(parts, plan.sources, strict=True)]
        sends = [(flat[part], peer) for peer, part in enumerate(slices) for flat in pool.flats[: plan.slots[rank]]]
        return _Round(pool, plan, slices, parts, self._post(receives, sends))

    def _sum(self, round: _Round) -> None:
        for request in round.requests:
            request.wait()
        rank, result, own = self._channel.rank, round.pool.flats[0], round.slices[self._channel.rank]
        if round.plan.slots[rank]:
            total = round.plan.fold(round.parts, round.plan.sources.index((rank, 0)))
        else:
            total = result[own].copy_(round.plan.fold(round.parts))
        if round.slices[0] != round.slices[1]:
            receives = [(result[part], peer) for peer, part in enumerate(round.slices)]
            self._results += self._post(receives, [(total, peer) for peer in range(self._channel.size)])

    def _spare(self, count: int, like: Tensor) -> Tensor:
        """Room for that many tensors like this one, apart from the room of the round before."""
        size = count * like.nbytes
        self._scratch.reverse()
        if len(self._scratch[0]) < size:
            self._scratch[0] = torch.empty(size, dtype=torch.uint8, device=self._device)
        return self._scratch[0][:size].view(like.dtype).view(count, len(like))

    def _post(self, receives: list[tuple[Tensor, int]], sends: list[tuple[Tensor, int]]) -> list[Any]:
        operations = [
            dist.P2POp(operation, tensor, peer, self._channel.device_group)
            for operation, pairs in ((dist.isend, sends), (dist.irecv, receives))
            for tensor, peer in pairs
            if peer != self._channel.rank and len(tensor)
        ]
        return dist.batch_isend_irecv(operations) if operations else []
