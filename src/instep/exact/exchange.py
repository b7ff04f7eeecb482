"""Summing the ranks' slots. Each rank sums one slice of every bucket, in the tree's order, and hands it to all.

The transport only moves bytes, so shared memory, gloo and NCCL give the same bits.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from instep.exact.control_channel import ControlChannel
from instep.exact.pool import Pool
from instep.exact.stages import Stage, stages
from instep.exact.tree import ReductionPlan, split
from instep.torch_compat import training as internals

_BLOCK = 256 << 10  # bytes that stay in a core's cache from the first addition to the last copy
_SMALL = 512 << 10  # up to this many bytes in all, a second round of messages costs more than every rank summing all
_SCRATCH_BUFFERS = 16  # that are kept: enough for all buckets under way, and for the shorter last one

Scratch = Callable[..., Tensor]  # takes a shape, and gives room that lasts until the bucket is done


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


class CollectiveSum:
    """The sum over gloo or NCCL: for each of a bucket's `stages`, an all-to-all, and then an all-gather of the results.

    All ranks must start the same buckets in the same order. On gloo, one bucket travels while others are summed. On a
    GPU all of it is queued on one stream of its own and the host never waits. That stream orders the calls on the
    several NCCL groups alike on all ranks, and it alone uses the scratch buffers.
    """

    def __init__(self, channel: ControlChannel, device: torch.device) -> None:
        self._channel, self._device = channel, device
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._scratch: list[Tensor] = []  # that no bucket is using
        self._under_way: list[Iterator[bool]] = []  # the latest first
        self._started = False

    def start(self, pool: Pool, bucket: int, plan: ReductionPlan) -> None:
        """Sum a bucket, once the work queued so far has filled it."""
        self._started = True
        if self._stream is None:
            self._under_way.insert(0, self._bucket(pool, bucket, plan))
            self._advance()
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            list(self._bucket(pool, bucket, plan))

    def finish(self) -> None:
        while self._under_way:
            self._advance()
        if self._stream and self._started:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        self._started = False

    def _advance(self) -> None:
        buckets, self._under_way = self._under_way, []
        self._under_way = [each for each in buckets if next(each, False)]

    def _bucket(self, pool: Pool, bucket: int, plan: ReductionPlan) -> Iterator[bool]:
        """Pauses after it has issued each collective, as often on every rank."""
        channel, whole = self._channel, pool.buckets[bucket]
        borrowed: list[Tensor] = []

        def scratch(*shape: int) -> Tensor:
            size = math.prod(shape) * result.element_size()
            if not size:
                return result.new_empty(shape)
            fits = [index for index, each in enumerate(self._scratch) if size <= each.numel() <= 2 * size]
            borrowed.append(self._scratch.pop(fits[0]) if fits else result.new_empty(size, dtype=torch.uint8))
            return borrowed[-1][:size].view(result.dtype).view(shape)

        route = stages(plan.shards, channel.hosts, channel.rank)
        result, *others = (flat[whole.start : whole.stop] for flat in pool.flats)
        sums_all = len(route) == 1 and result.nbytes * max(len(plan.sources) - 1, 1) <= _SMALL
        for work in self._sum(route, [result, *others][: plan.slots[channel.rank]], result, sums_all, scratch):
            yield True
            if work is not None:
                work.wait()
        self._scratch = (borrowed + self._scratch)[:_SCRATCH_BUFFERS]

    def _sum(
        self, route: list[Stage | None], parts: list[Tensor], result: Tensor, sums_all: bool, scratch: Scratch
    ) -> Iterator[Any]:
        """Make `result` the sum of all ranks' parts, which are spoilt. With `sums_all`, each rank sums all of it."""
        stage, *later = route
        if stage is None:
            yield from (None, None)
            return
        is_owner, width = stage.place < stage.owners, len(result) // (1 if sums_all else stage.owners)
        tables = [part.view(-1, width).expand(stage.owners, width) for part in parts]
        peers = slice(1 - stage.place, 2 - stage.place) if stage.is_pair else slice(None)
        received = scratch(sum(stage.receives), width)
        sent = _interleaved([table[peers] for table in tables], sum(stage.sends), width, scratch)
        yield self._all_to_all(stage, received, sent, stage.receives, stage.sends)
        rows = list(received.unbind())
        if stage.is_pair and is_owner:
            kept = [table[stage.place] for table in tables]
            rows = rows + kept if stage.place else kept + rows
        own = result if sums_all else result[stage.place * width : (stage.place + 1) * width]
        sums = _add(stage, rows, None if later else own) if is_owner else []
        if later:
            yield from self._sum(later, sums, own, False, scratch)
        if not sums_all:
            yield self._all_gather(stage, result.view(stage.owners, width), scratch)

    def _all_gather(self, stage: Stage, slices: Tensor, scratch: Scratch) -> Any:
        """As an all-to-all: gloo's all-gather passes slices round a ring, one rank after another, and copies twice."""
        size, own = len(stage.members), slices[stage.place : stage.place + 1]
        if stage.is_pair and stage.owners == size:
            other = [stage.place, 1 - stage.place]
            return self._all_to_all(stage, slices[1 - stage.place : 2 - stage.place], own, other, other)
        sent = scratch(size * len(own), slices.shape[1])
        if len(own):
            sent.copy_(own)
        owners = [1] * stage.owners + [0] * (size - stage.owners)
        return self._all_to_all(stage, slices, sent, owners, [len(own)] * size)

    def _all_to_all(self, stage: Stage, received: Tensor, sent: Tensor, receives: list[int], sends: list[int]) -> Any:
        if len(stage.members) == 1:
            return None
        group = self._channel.group_of(stage.members)
        return dist.all_to_all_single(_bytes(received), _bytes(sent), receives, sends, group, self._stream is None)


def _interleaved(tables: list[Tensor], rows: int, width: int, scratch: Scratch) -> Tensor:
    """The first row of each table, then the second of each, and so on."""
    if len(tables) == 1 and tables[0].is_contiguous():
        return tables[0]
    joined = scratch(rows, width)
    if rows:
        torch.stack(tables, 1, out=joined.view(-1, len(tables), width))
    return joined


def _add(stage: Stage, rows: list[Tensor], total: Tensor | None) -> list[Tensor]:
    """The stage's sums. The last stage has one, which goes into `total`."""
    for lefts, rights in stage.additions if total is None else stage.additions[:-1]:
        internals.add_all(list(map(rows.__getitem__, lefts)), list(map(rows.__getitem__, rights)))
    if total is None:
        return [rows[each] for each in stage.sums]
    if not stage.additions:
        return [total.copy_(rows[0])]
    (left,), (right,) = stage.additions[-1]
    return [torch.add(rows[left], rows[right], out=total)]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)
