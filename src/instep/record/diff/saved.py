"""Pairs what two runs saved in one step.

A name that both save must hold the same value. Only a name that one run lacks may have been renamed.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple


class Saved(NamedTuple):
    name: str
    file: int  # 0 if it is not known
    line: int
    value: int


_Likeness = Callable[[Saved], Hashable]  # falsy for one that is like no other
_LIKENESSES: list[_Likeness] = [
    lambda each: each.file and (each.name, each.file),
    lambda each: (each.name, each.line),
    lambda each: (each.name,),
]


def unmatched(ours: dict[int, Saved], theirs: dict[int, Saved]) -> tuple[set[int], set[int]]:
    """The keys of the first pair of each name whose values differ, and of other names that only one run has."""
    ours, theirs = dict(ours), dict(theirs)
    conflicts: dict[str, tuple[int, int]] = {}
    for likeness in _LIKENESSES:
        _take_pairs(ours, theirs, partial(_with_value, likeness))
        for name, one, other in _take_pairs(ours, theirs, likeness):
            conflicts.setdefault(name, (one, other))
    _take_pairs(ours, theirs, lambda each: (each.value,))
    alone = [{key for key, each in left.items() if each.name not in conflicts} for left in (ours, theirs)]
    return alone[0] | {one for one, _ in conflicts.values()}, alone[1] | {other for _, other in conflicts.values()}


def _with_value(likeness: _Likeness, each: Saved) -> Hashable:
    return (key := likeness(each)) and (key, each.value)


def _take_pairs(ours: dict[int, Saved], theirs: dict[int, Saved], likeness: _Likeness) -> list[tuple[str, int, int]]:
    """Remove those that are alike, in order, and return each pair's name and keys."""
    candidates: dict[Hashable, list[int]] = defaultdict(list)
    for at in reversed(theirs):
        candidates[likeness(theirs[at])].append(at)
    pairs = []
    for at, each in list(ours.items()):
        if (key := likeness(each)) and candidates[key]:
            pairs.append((each.name, at, match := candidates[key].pop()))
            del ours[at], theirs[match]
    return pairs
