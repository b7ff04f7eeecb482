"""The traced operations of the ranks and of the reference, matched with each other.

An operation fits if the reference's result is the ranks' results joined, or is a multiple of their mean.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from instep.check.scaling.events import TracedOp
from instep.check.scaling.launch_events import ScalingRecords

GATHER = "dist.all_gather"  # how the name of each kind of gather begins

_CLOSE = 1e-9  # far above the rounding of one float64 operation
_SHARED = 0.1  # of a rank's values must be in the reference; padding, and what follows from it, need not be


class Fit(NamedTuple):
    joined: bool = False
    factor: float | None = None  # the ranks' mean over the reference
    equal: bool = False  # all ranks have the same

    @property
    def holds(self) -> bool:
        return self.joined or self.factor is not None

    @property
    def is_pooled(self) -> bool:
        """Each rank has reduced its own samples to this."""
        return self.factor is not None and not self.equal


@dataclass(frozen=True, eq=False)
class MatchedOp:
    op: TracedOp  # on the first of the ranks
    peers: list[TracedOp]  # on each rank and replica
    reference: TracedOp | None
    fit: Fit
    number: int


class MatchedGraph:
    """What led to the reference's `micro_batch`-th backward pass of the step. `joins_all` is as in its config."""

    def __init__(
        self,
        ranks: ScalingRecords,
        reference: ScalingRecords,
        micro_batch: int,
        micro_batches: int,
        devices: int,
        joins_all: bool = False,
    ) -> None:
        groups = 1 if joins_all else micro_batches
        size = ranks.world // groups
        group = ranks.by_rank(TracedOp)[micro_batch % groups * size :][:size]
        self.ops, self.backward = group[0], micro_batch // micro_batches
        self._peers: dict[tuple[str, int, int], list[TracedOp]] = defaultdict(list)
        for op in (op for ops in group for op in ops):
            self._peers[op.site, op.count, op.backward].append(op)
        mine = (op for op in reference.of(TracedOp) if op.backward % micro_batches == micro_batch % micro_batches)
        self._reference = {(op.site, op.count, op.backward // micro_batches): op for op in mine}
        self._factors = sorted(
            {devices**i * micro_batches**j for i in range(-2, 3) for j in (-1, 0, 1)}, key=lambda f: abs(math.log(f))
        )
        self.node = cache(self._node)

    @property
    def loss(self) -> MatchedOp | None:
        found = (number for number, op in enumerate(self.ops) if op.name == "backward" and op.backward == self.backward)
        return next(map(self.node, found), None)

    def inputs(self, node: MatchedOp) -> list[MatchedOp]:
        """The nearest operations before it that the reference has too."""
        return [each for each in self._walk(node, lambda each: each.reference is None) if each.reference is not None]

    def ancestors(self, node: MatchedOp) -> list[MatchedOp]:
        """Earliest first."""
        return sorted(self._walk(node, lambda each: True), key=lambda each: each.number)

    def _walk(self, node: MatchedOp, passes: Callable[[MatchedOp], bool]) -> Iterator[MatchedOp]:
        seen: set[int] = set()
        waiting = node.op.inputs[::-1]
        while waiting:
            if (number := waiting.pop()) not in seen:
                seen.add(number)
                yield (found := self.node(number))
                if passes(found):
                    waiting += found.op.inputs[::-1]

    def _node(self, number: int) -> MatchedOp:
        op = self.ops[number]
        peers = self._peers[key := (op.site, op.count, op.backward)]
        reference = self._reference.get(key)
        if reference is None or not reference.sketch or not all(each.sketch for each in peers):
            return MatchedOp(op, peers, None, Fit(), number)
        return MatchedOp(op, peers, reference, fit_of(peers, reference, self._factors), number)


def fit_of(peers: list[TracedOp], reference: TracedOp, factors: list[float]) -> Fit:
    if all(peer.shape == reference.shape for peer in peers):
        parts, whole = [np.frombuffer(peer.sketch) for peer in peers], np.frombuffer(reference.sketch)
        equal = all(
            peer.sketch == peers[0].sketch or _is_close(part, parts[0]) for peer, part in zip(peers, parts, strict=True)
        )
        if equal and peers[0].sketch == reference.sketch:
            return Fit(factor=1, equal=True)
        with np.errstate(all="ignore"):
            mean = np.mean(parts, axis=0)
        if factor := next((each for each in factors if _is_close(mean, each * whole)), None):
            return Fit(factor=factor, equal=equal)
        if not reference.sample or math.prod(reference.shape) <= 1:
            return Fit(equal=equal)
    return Fit(joined=all(share_in(peer.sample, reference.sample) >= _SHARED for peer in peers))


def gathers(ranks: ScalingRecords) -> bool:
    return any(op.name.startswith(GATHER) for op in ranks.of(TracedOp))


def differ_only_by_gathering(plain: ScalingRecords, swapped: ScalingRecords, shift: int) -> bool:
    """Whether swapping the ranks' recordings changed the loss, and only through the order of what is gathered.

    Each rank must compute what the rank that it replays did, up to the gathers, and use the same numbers after them.
    """
    originals, changed = plain.by_rank(TracedOp), False
    for rank, ops in enumerate(swapped.by_rank(TracedOp)):
        replayed = {(op.site, op.count, op.backward): op for op in originals[(rank + shift) % plain.world]}
        needed: set[int] = set()
        for number, op in reversed(list(enumerate(ops))):
            if op.name == "backward" or number in needed:
                needed.update((number, *op.inputs))
        gathered: set[int] = set()
        for number in sorted(needed):
            op = ops[number]
            other = replayed.get((op.site, op.count, op.backward))
            if other is None or other.numbers != op.numbers:
                return False
            is_same = op.sketch == other.sketch or _is_close(np.frombuffer(op.sketch), np.frombuffer(other.sketch))
            if op.name.startswith(GATHER) or not gathered.isdisjoint(op.inputs):
                gathered.add(number)
                changed |= op.name == "backward" and not is_same
            elif not is_same:
                return False
    return changed


def share_in(part: bytes, whole: bytes) -> float:
    """How many of one tensor's values another has, as far as their samples overlap."""
    ours, theirs = np.frombuffer(part, np.uint32), np.frombuffer(whole, np.uint32)
    if not len(ours):
        return 1.0
    if len(theirs) and (ours <= theirs[-1]).any():
        ours = ours[ours <= theirs[-1]]
    return float(np.isin(ours, theirs).mean())


def _is_close(one: np.ndarray, other: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return one.shape == other.shape and bool(
            np.linalg.norm(one - other) <= _CLOSE * np.linalg.norm(other) < math.inf
        )
