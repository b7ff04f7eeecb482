"""The one order in which shards are summed, and who computes which part of it.

The sum of shards `lo:hi` is the sum of its left half plus the sum of its right half. That tree depends on the number
of shards alone. A rank takes a run of shards and sums the largest subtrees inside it, each into a *slot*; the exchange
sums the slots in the rest of the tree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

Hosts = tuple[int, ...]  # for each rank, the number of its host


class Move(NamedTuple):
    """What a rank does with one shard's gradient, on a stack of partial sums whose bottom is a slot."""

    shard: int
    slot: int
    depth: int  # the stack's height when the gradient arrives
    floor: int  # the level at which it comes to rest, having been added to every partial sum from there up


@dataclass(frozen=True)
class ReductionPlan:
    shards: int
    order: list[int]  # the ranks, from the tree's left to its right
    subtrees: list[list[range]]  # of each rank, the shards that each slot sums
    moves: list[list[Move]]  # of each rank
    slots: list[int]  # how many each rank fills
    sources: list[tuple[int, int]]  # every slot as (rank, slot), from left to right
    additions: list[tuple[int, int]]  # pairs of indices into `sources`; the first then stands for both

    def fold(self, parts: Sequence[Tensor]) -> Tensor:
        """Sum one part for each source, in place. The result is the first, and the others are spoilt."""
        for left, right in self.additions:
            parts[left].add_(parts[right])
        return parts[0]


@lru_cache(maxsize=64)
def plan(shards: int, hosts: Hosts) -> ReductionPlan:
    """A host's ranks get neighbouring shards, so that the host can sum them by itself."""
    whole, order = range(shards), [rank for ranks in ranks_by_host(hosts) for rank in ranks]
    runs = dict(zip(order, _partition(whole, len(hosts)), strict=True))
    subtrees = [list(_subtrees(whole, runs[rank])) for rank in range(len(hosts))]
    moves = [[move for slot, tree in enumerate(trees) for move in _moves(tree, slot, 0, 0)] for trees in subtrees]
    sources = [(rank, slot) for rank in order for slot in range(len(subtrees[rank]))]
    starts = {subtrees[rank][slot].start: index for index, (rank, slot) in enumerate(sources)}
    leaves = {tree for trees in subtrees for tree in trees}
    additions = [(starts[left], starts[right]) for level in levels([whole], leaves) for left, right in level]
    return ReductionPlan(shards, order, subtrees, moves, list(map(len, subtrees)), sources, additions)


def ranks_by_host(hosts: Hosts) -> list[tuple[int, ...]]:
    found: dict[int, list[int]] = {}
    for rank, host in enumerate(hosts):
        found.setdefault(host, []).append(rank)
    return list(map(tuple, found.values()))


def merged(shards: int, subtrees: list[range]) -> list[range]:
    """The largest subtrees that these neighbouring ones add up to."""
    run = range(min(each.start for each in subtrees), max(each.stop for each in subtrees)) if subtrees else range(0)
    return list(_subtrees(range(shards), run))


def levels(trees: list[range], leaves: set[range]) -> list[list[tuple[int, int]]]:
    """The additions that make the trees from the leaves, each side by its first shard. A level's are independent."""
    found = []
    while pairs := [_halves(tree) for tree in trees if tree not in leaves]:
        found.append([(left.start, right.start) for left, right in pairs])
        trees = [half for pair in pairs for half in pair]
    return found[::-1]


def split(length: int, parts: int) -> list[slice]:
    """Consecutive slices whose lengths differ by at most one, the longer ones first."""
    size, longer = divmod(length, parts)
    return [slice(*pair) for pair in pairwise(part * size + min(part, longer) for part in range(parts + 1))]


def _halves(tree: range) -> list[range]:
    return [tree[half] for half in split(len(tree), 2)]


def _partition(shards: range, ranks: int) -> list[range]:
    # Halving the ranks along with the tree leaves each rank one subtree when their number is a power of two.
    if ranks % 2 == 0:
        return [run for half in _halves(shards) for run in _partition(half, ranks // 2)]
    return [shards[part] for part in split(len(shards), ranks)]


def _subtrees(tree: range, run: range) -> Iterator[range]:
    if max(tree.start, run.start) >= min(tree.stop, run.stop):
        return
    if run.start <= tree.start and tree.stop <= run.stop:
        yield tree
    else:
        for half in _halves(tree):
            yield from _subtrees(half, run)


def _moves(tree: range, slot: int, depth: int, floor: int) -> Iterator[Move]:
    if len(tree) == 1:
        yield Move(tree.start, slot, depth, floor)
    else:
        left, right = _halves(tree)
        yield from _moves(left, slot, depth, depth)
        yield from _moves(right, slot, depth + 1, floor)
