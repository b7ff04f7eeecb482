"""The ways of seeing some ranks as a grid, and how well each suits the values that the ranks start with."""

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import combinations, product

Coordinates = list[tuple[int, ...]]  # of each rank


def divisors(count: int) -> list[int]:
    return [each for each in range(1, count + 1) if not count % each]


def grids(count: int, sizes: Sequence[int]) -> Iterator[Coordinates]:
    """Those in which neighbouring ranks differ come first."""
    for strides in product(*(divisors(count // size) for size in sizes)):
        found = [tuple(at // stride % size for stride, size in zip(strides, sizes, strict=True)) for at in range(count)]
        if len(set(found)) == math.prod(sizes):
            yield found


def separated(coordinates: Coordinates, values: Sequence[Hashable | None]) -> int:
    """How many pairs of ranks have the same value and different coordinates. None is no evidence."""
    pairs = combinations(zip(coordinates, values, strict=True), 2)
    return sum(here != there and ours is not None and ours == theirs for (here, ours), (there, theirs) in pairs)


def confused(coordinates: Coordinates, values: Sequence[Hashable]) -> int:
    """How many pairs of ranks have the same coordinates and different values."""
    pairs = combinations(zip(coordinates, values, strict=True), 2)
    return sum(here == there and ours != theirs for (here, ours), (there, theirs) in pairs)
