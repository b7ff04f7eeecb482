"""The values of a traced iteration as a graph, and which of them another process computed too, in any order."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from instep.check.scaling.launch_events import ScalingRecords
from instep.check.scaling.layouts import events
from instep.instrument import sketches
from instep.report.places import Place

# Two float64 results are the same value within this much of it, and of the largest of its tensor.
_RELATIVE, _OF_LARGEST = 1e-10, 1e-12
_CANCELLED = 1e-7  # of the largest; a smaller value may be nothing but rounding
_MOST_MISSING = 0.005  # of a sample; a value that rounds to another float32 number drops out of the other side's

Site = tuple[str, Place | None]  # a call's name and line


class Trace:
    """Of one process. Values are known by their numbers."""

    def __init__(self, run: ScalingRecords, rank: int) -> None:
        self.rank, self.nodes = rank, run.of(events.TracedValue, rank)
        self.values = [np.frombuffer(each.values) for each in self.nodes]
        self.gradients = {each.number: np.frombuffer(each.values) for each in run.of(events.TracedGradient, rank)}
        self.consumers: list[list[int]] = [[] for _ in self.nodes]
        self.is_learned: list[bool] = []  # a parameter has a part in it
        self.weights: list[frozenset[str]] = []  # the parameters that it alone is made from, as by a cast
        for number, node in enumerate(self.nodes):
            for each in node.inputs:
                self.consumers[each].append(number)
            self.is_learned.append(bool(node.key) or node.requires_grad or any(self.is_learned[i] for i in node.inputs))
            sources = [self.weights[each] for each in node.inputs]
            self.weights.append(frozenset([node.key]) if node.key else _union(sources))
        self.roots = [number for number, node in enumerate(self.nodes) if node.name in ("backward", "grad")]

    def place(self, number: int) -> Place | None:
        return next(iter(self.nodes[number].stack), None)

    def site(self, number: int) -> Site:
        return self.nodes[number].name, self.place(number)

    def reads(self, number: int) -> frozenset[str]:
        """The parameters that this operation applies to other values."""
        inputs = [] if self.weights[number] else self.nodes[number].inputs
        return frozenset().union(*(self.weights[each] for each in inputs))

    def ancestors(self, starts: Iterable[int], goes_past: Callable[[int], bool] = lambda number: True) -> list[int]:
        """In order, with the starts."""
        return _reached(starts, lambda number: self.nodes[number].inputs if goes_past(number) else ())

    def descendants(self, starts: Iterable[int], goes_past: Callable[[int], bool] = lambda number: True) -> list[int]:
        return _reached(starts, lambda number: self.consumers[number] if goes_past(number) else ())

    @cached_property
    def live(self) -> set[int]:
        """Those that a loss depends on."""
        return set(self.ancestors([*self.roots, *self.gradients]))

    def telling(self, number: int) -> np.ndarray:
        """The positions of the values that no other computation would give by chance."""
        values = self.values[number]
        if not (self.is_learned[number] and len(values)) or self.weights[number]:
            return np.zeros(0, int)
        return np.flatnonzero((values != values.astype(np.float32)) & (abs(values) > _CANCELLED * abs(values).max()))


class Overlap(NamedTuple):
    """Equal values of two tensors."""

    trace: Trace
    number: int
    own: np.ndarray  # positions
    theirs: np.ndarray


class MatchedTrace:
    """One trace, against all values of some others."""

    def __init__(self, trace: Trace, others: "ValueSet") -> None:
        self.trace, self._others = trace, others
        self.overlaps, self.agrees = cache(self._find_overlaps), cache(self._find_agrees)

    @cached_property
    def explained(self) -> set[int]:
        """Those that agree, or lead to one that does. This steps over partial sums and ring attention's blocks."""
        return set(self.trace.ancestors(each for each in range(len(self.trace.nodes)) if self.agrees(each)))

    @cached_property
    def unexplained(self) -> list[int]:
        return [each for each in sorted(self.trace.live - self.explained) if self.agrees(each) is False]

    def _find_overlaps(self, number: int) -> list[Overlap]:
        return self._others.overlaps(self.trace.values[number], self.trace.telling(number))

    def _find_agrees(self, number: int) -> bool | None:
        """None if its values tell nothing."""
        if not len(telling := self.trace.telling(number)):
            return None
        values = self.trace.values[number]
        reach = np.zeros(len(values))  # for a value that was found, the highest hash that a sample with it goes up to
        for trace, other, own, _ in self.overlaps(number):
            highest = np.inf if trace.nodes[other].is_whole else sketches.hashes(trace.values[other]).max()
            reach[own] = np.maximum(reach[own], highest)
        if not (found := np.count_nonzero(reach)):
            return False
        missing = (reach[telling] == 0) & (sketches.hashes(values[telling]) <= reach[reach > 0].min())
        return bool(missing.sum() <= _MOST_MISSING * found)


class ValueSet:
    def __init__(self, traces: Sequence[Trace]) -> None:
        self._tensors = [(trace, number) for trace in traces for number in range(len(trace.nodes))]
        positions = [trace.telling(number) for trace, number in self._tensors]
        parts = (trace.values[number][at] for (trace, number), at in zip(self._tensors, positions, strict=True))
        values = np.concatenate([np.zeros(0), *parts])
        order = np.argsort(values)
        self._values, self._positions = values[order], np.concatenate([np.zeros(0, int), *positions])[order]
        self._owners = np.repeat(np.arange(len(positions)), [len(each) for each in positions])[order]

    def overlaps(self, values: np.ndarray, positions: np.ndarray) -> list[Overlap]:
        if not len(positions):
            return []
        wanted = values[positions]
        margin = _RELATIVE * abs(wanted) + _OF_LARGEST * abs(wanted).max()
        first = np.searchsorted(self._values, wanted - margin)
        counts = np.searchsorted(self._values, wanted + margin, "right") - first
        own = np.repeat(positions, counts)
        found = np.arange(len(own)) + np.repeat(first - (np.cumsum(counts) - counts), counts)
        owners = self._owners[found]
        return [
            Overlap(*self._tensors[owner], own[owners == owner], self._positions[found[owners == owner]])
            for owner in np.unique(owners)
        ]


class Traces:
    """One iteration of the ranks and of one process."""

    def __init__(self, ranks: ScalingRecords, reference: ScalingRecords) -> None:
        self._ranks = [Trace(ranks, rank) for rank in range(ranks.world)]
        self.reference = MatchedTrace(Trace(reference, 0), ValueSet(self._ranks))
        self.is_complete = not any(run.of(events.TraceCutShort) for run in (ranks, reference))
        self.backward_collectives = [place for each in ranks.of(events.BackwardCollective) for place in each.stack]

    @cached_property
    def ranks(self) -> list[MatchedTrace]:
        values = ValueSet([self.reference.trace])
        return [MatchedTrace(each, values) for each in self._ranks]

    @cached_property
    def by_site(self) -> dict[Site, list[tuple[Trace, int]]]:
        """The ranks' values."""
        found = defaultdict(list)
        for trace in self._ranks:
            for number in range(len(trace.nodes)):
                found[trace.site(number)].append((trace, number))
        return dict(found)


def gradient_pair(trace: Trace, number: int, overlap: Overlap) -> tuple[np.ndarray, np.ndarray] | None:
    """The gradients of two tensors, where their values are the same. None if none is known."""
    own, theirs = trace.gradients.get(number), overlap.trace.gradients.get(overlap.number)
    if own is None or theirs is None:
        return None
    own, theirs = own[overlap.own], theirs[overlap.theirs]
    known = np.isfinite(own) & np.isfinite(theirs)
    return (own[known], theirs[known]) if own[known].any() or theirs[known].any() else None


def _union(sources: list[frozenset[str]]) -> frozenset[str]:
    return frozenset().union(*sources) if all(sources) else frozenset()


def _reached(starts: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> list[int]:
    waiting = list(starts)
    seen = set(waiting)
    while waiting:
        fresh = set(neighbours(waiting.pop())) - seen
        seen |= fresh
        waiting += fresh
    return sorted(seen)
