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

from instep.check.scaling.events import Op
from instep.check.scaling.launch_events import Run

_CLOSE = 1e-9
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
class Node:
    op: Op  # on the first of the ranks
    peers: list[Op]  # on each rank and replica
    reference: Op | None
    fit: Fit
    number: int


class Graph:
    """What led to the reference's `turn`-th backward pass of the step."""

    def __init__(self, ranks: Run, reference: Run, turn: int, turns: int, devices: int) -> None:
        size = ranks.world // turns
        group = ranks.by_rank(Op)[turn % turns * size :][:size]
        self.ops, self.backward = group[0], turn // turns
        self._peers: dict[tuple[str, int, int], list[Op]] = defaultdict(list)
        for op in (op for ops in group for op in ops):
            self._peers[op.site, op.count, op.backward].append(op)
        mine = (op for op in reference.of(Op) if op.backward % turns == turn % turns)
        self._reference = {(op.site, op.count, op.backward // turns): op for op in mine}
        self._factors = sorted(
            {devices**i * turns**j for i in range(-2, 3) for j in (-1, 0, 1)}, key=lambda f: abs(math.log(f))
        )
        self.node = cache(self._node)

    @property
    def loss(self) -> Node | None:
        found = (number for number, op in enumerate(self.ops) if op.name == "backward" and op.backward == self.backward)
        return next(map(self.node, found), None)

    def inputs(self, node: Node) -> list[Node]:
        """The nearest operations before it that the reference has too."""
        return [each for each in self._walk(node, lambda each: each.reference is None) if each.reference is not None]

    def ancestors(self, node: Node) -> list[Node]:
        """Earliest first."""
        return sorted(self._walk(node, lambda each: True), key=lambda each: each.number)

    def _walk(self, node: Node, passes: Callable[[Node], bool]) -> Iterator[Node]:
        seen: set[int] = set()
        waiting = node.op.inputs[::-1]
        while waiting:
            if (number := waiting.pop()) not in seen:
                seen.add(number)
                yield (found := self.node(number))
                if passes(found):
                    waiting += found.op.inputs[::-1]

    def _node(self, number: int) -> Node:
        op = self.ops[number]
        peers = self._peers[key := (op.site, op.count, op.backward)]
        reference = self._reference.get(key)
        if reference is None or not reference.sketch or not all(each.sketch for each in peers):
            return Node(op, peers, None, Fit(), number)
        return Node(op, peers, reference, fit_of(peers, reference, self._factors), number)


def fit_of(peers: list[Op], reference: Op, factors: list[float]) -> Fit:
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
