"""Sorts the ranks of a disagreement into sides, and gives each side its traces."""

from collections.abc import Mapping, Sequence

from instep.guard.analysis import deadlock, waiting
from instep.guard.analysis.rank_groups import RankGroup
from instep.guard.analysis.timeline import Timeline
from instep.guard.messages import TraceExcerpt

MOST_TRACES = 16  # for one diagnosis, so that its cost does not grow with the job

Side = tuple[list[int], tuple[int, int] | None]


def with_traces(excerpts: Mapping[int, TraceExcerpt], sides: Sequence[Side]) -> list[RankGroup] | None:
    """None if one of the first two sides cannot be heard."""
    heard = [[Timeline(excerpts[rank]) for rank in ranks[:MOST_TRACES] if rank in excerpts] for ranks, _ in sides]
    found = [
        RankGroup(sorted(ranks), lines, entry) for (ranks, entry), lines in zip(sides, heard, strict=True) if lines
    ]
    return found if all(heard[:2]) else None


def entry_of(waits: deadlock.Waits, rank: int) -> tuple[int, int]:
    return waits[rank][0].channel, waits[rank][0].index


def of_deadlock(waits: deadlock.Waits, left: set[int]) -> list[Side]:
    """First the two at the root of the wait: a rank that has left or is in a cycle, and one that waits for it."""
    waiter, seen = min(waits), set()
    while (lacked := waits[waiter][1][0]) in waits and lacked not in seen and lacked not in left:
        seen.add(waiter)
        waiter = lacked
    sides: list[Side] = [(ranks, entry) for ranks, entry, _ in waiting.groups(waits)]
    sides += [([rank for rank in waits[waiter][1] if rank in left], None)] if lacked in left else []
    first, second = (next(side for side in reversed(sides) if rank in side[0]) for rank in (lacked, waiter))
    rest = [side for side in sides if side is not first and side is not second][:2]
    return [
        (sorted(side[0], key=lambda rank: rank not in (lacked, waiter)), side[1]) for side in (first, second, *rest)
    ]
