"""Compares one step of two processes.

Events with equal values cancel wherever they stand in the step, so added logging, another order of backward, renamed
modules and moved lines disturb nothing. What is left over is paired by what it is, and only then called a difference.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from instep.records import fingerprints as fp
from instep.records.recording import Piece, Stream

ROUND = 1 << 15  # events read at a time
_MOST_WAITING = 1 << 17  # events that wait for their twins
_ODD = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93], np.uint64)
_ROW = np.dtype([("ids", "u4", 2), ("values", "u8", 4), ("position", "i8"), ("clock", "i8"), ("previous", "i8")])
_FLAGS = np.dtype([("kept", "?"), ("ticks", "?"), ("coarse", "?")])


class Event(NamedTuple):
    site: fp.Site
    layout: str
    values: tuple[int, ...]
    order: tuple[int, int]  # how many events before it have a twin, and how many have none
    clock: int  # how far into the step it is, in a way that the ranks of a job share
    previous: fp.Site | None


class Difference(NamedTuple):
    """An event as each run had it, or one that only one of them had."""

    a: Event | None
    b: Event | None
    firm: bool  # it alone shows that the runs part

    @property
    def event(self) -> Event:
        return self.b or self.a  # type: ignore[return-value]

    @property
    def order(self) -> tuple[int, int]:
        return max(each.order for each in (self.a, self.b) if each)

    def differs(self, column: int) -> bool:
        return bool(self.a and self.b and self.a.values[column] != self.b.values[column])


class Side:
    """One process's events of the present step that have found no twin yet."""

    def __init__(self, stream: Stream, keeps: Callable[[fp.Site], bool]) -> None:
        self.stream, self._keeps = stream, keeps
        self._flags = np.zeros(0, _FLAGS)
        self._none = np.zeros(0, _ROW)
        self.begin_step()

    def begin_step(self) -> None:
        self.waiting = self._none
        self.overflowed = False
        self._position = self._clock = 0
        self._previous = -1

    def add(self, piece: Piece) -> None:
        ids, values = self.stream.arrays(piece)
        flags = self._flags_of(ids[:, fp.SITE])
        clocks = self._clock + np.cumsum(flags["ticks"]) - flags["ticks"]
        kept = flags["kept"]
        rows = np.empty(np.count_nonzero(kept), _ROW)
        rows["ids"], rows["values"], rows["clock"] = ids[kept], values[kept], clocks[kept]
        rows["position"] = np.arange(self._position, self._position + len(rows))
        sites = np.concatenate([[self._previous], rows["ids"][:, fp.SITE]])
        rows["previous"], self._previous = sites[:-1], int(sites[-1])
        self._position += len(rows)
        self._clock += np.count_nonzero(flags["ticks"])
        self.waiting = np.concatenate([self.waiting, rows]) if len(self.waiting) else rows

    def drop(self, cancelled: np.ndarray) -> None:
        self.waiting = self.waiting[~cancelled]
        if len(self.waiting) > _MOST_WAITING:
            self.overflowed = True
            kept = self._flags["coarse"][self.waiting["ids"][:, fp.SITE]]
            kept[: _MOST_WAITING // 2] = True
            self.waiting = self.waiting[kept][:_MOST_WAITING]

    def signatures(self) -> np.ndarray:
        """Equal for equal values, but told apart by how often they have come before."""
        plain = (self.waiting["values"] * _ODD).sum(axis=1, dtype=np.uint64)
        order = np.argsort(plain, kind="stable")
        ordered = plain[order]
        plain[order] += (np.arange(len(plain)) - np.searchsorted(ordered, ordered)).astype(np.uint64) * _ODD[0]
        return plain

    def leftovers(self) -> list[Event]:
        """The first of each site."""
        firsts = np.sort(np.unique(self.waiting["ids"][:, fp.SITE], return_index=True)[1])
        rows, sites, layouts = self.waiting[firsts], self.stream.sites, self.stream.layouts
        columns = zip(firsts.tolist(), *(rows[name].tolist() for name in _ROW.names or ()), strict=True)
        return [
            Event(
                sites[site],
                layouts[layout],
                tuple(values),
                (position - index, index),
                clock,
                sites[before] if before >= 0 else None,
            )
            for index, (site, layout), values, position, clock, before in columns
        ]

    def _flags_of(self, sites: np.ndarray) -> np.ndarray:
        if new := self.stream.sites[len(self._flags) :]:
            flags = [(self._keeps(site), _ticks(site), site.kind not in fp.DEPTH_OF) for site in new]
            self._flags = np.concatenate([self._flags, np.array(flags, _FLAGS)])
        return self._flags[sites]


@dataclass
class Outcome:
    differences: list[Difference]  # in order
    events: int  # of the run that had fewer
    overflowed: bool = False  # some events were never compared


def compare_step(a: Side, b: Side, step: int) -> Outcome:
    counts, begun = [0, 0], False
    while a.stream.step == step or b.stream.step == step:
        pieces = a.stream.take(step, ROUND), b.stream.take(step, ROUND)
        counts = [count + len(piece.ids) // fp.ID_BYTES for count, piece in zip(counts, pieces, strict=True)]
        if not begun:
            if pieces[0].values == pieces[1].values and step not in (a.stream.step, b.stream.step):
                break
            begun = True
            a.begin_step()
            b.begin_step()
        a.add(pieces[0])
        b.add(pieces[1])
        _cancel(a, b)
    if not begun:
        return Outcome([], min(counts))
    whole = a.stream.finished == b.stream.finished == step or bool(a.stream.end and b.stream.end)
    stepped = a.stream.finished == b.stream.finished == step
    differences = _pair(a.leftovers(), b.leftovers(), whole, stepped)
    return Outcome(sorted(differences, key=lambda each: each.order), min(counts), a.overflowed and b.overflowed)


def _cancel(a: Side, b: Side) -> None:
    if len(a.waiting) == len(b.waiting) and np.array_equal(a.waiting["values"], b.waiting["values"]):
        a.waiting, b.waiting = a.waiting[:0], b.waiting[:0]
        return
    ours, theirs = a.signatures(), b.signatures()
    a.drop(_among(ours, theirs))
    b.drop(_among(theirs, ours))


def _among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    if not len(others):
        return np.zeros(len(values), bool)
    ordered = np.sort(others)
    return ordered[np.searchsorted(ordered, values) % len(ordered)] == values


def _ticks(site: fp.Site) -> bool:
    """Evaluation and loading are left out, since often only one rank does them."""
    return site.kind == "collective" or (site.kind != "op" and site.phase in ("forward", "backward"))


def identity(site: fp.Site) -> Hashable:
    """The same in two versions of the code, wherever the line has moved."""
    return site.kind, site.phase, site.name, site.module, site.node, site.place.source.strip() if site.place else ""


def _by_name(site: fp.Site) -> Hashable:
    return site.kind, site.phase, site.name


def _by_kind(site: fp.Site) -> Hashable:
    return (site.kind, site.phase, site.firm) if site.kind in ("input", "output", "gradient", "weights") else None


def _pair(ours: list[Event], theirs: list[Event], whole: bool, stepped: bool) -> list[Difference]:
    """A step that was cut short lacks events, so only the surest pairs count in it."""
    differences = []
    for likeness in (identity, _by_name, _by_kind) if whole else (identity,):
        candidates: dict[Hashable, list[Event]] = {}
        for event in reversed(theirs):
            candidates.setdefault(likeness(event.site), []).append(event)
        unpaired = []
        for event in ours:
            if (key := likeness(event.site)) is not None and candidates.get(key):
                twin = candidates[key].pop()
                differences.append(Difference(event, twin, _is_firm(event, twin, likeness is identity)))
            else:
                unpaired.append(event)
        ours = unpaired
        theirs = sorted((event for events in candidates.values() for event in events), key=lambda event: event.order)
    differences += [Difference(event, None, stepped and event.site.kind in ("gradient", "weights")) for event in ours]
    return differences + [
        Difference(None, event, stepped and event.site.kind in ("gradient", "weights")) for event in theirs
    ]


def _is_firm(a: Event, b: Event, same_line: bool) -> bool:
    if not (a.site.firm and b.site.firm) or (a.site.kind == "op" and not same_line):
        return False
    # Backward's kernels are handed workspaces and unused seeds, which hold anything.
    inputs_count = a.site.phase in ("forward", "evaluation") and a.values[fp.INPUTS] != b.values[fp.INPUTS]
    return inputs_count or a.values[fp.OUTPUTS] != b.values[fp.OUTPUTS]
