"""Compares one step of two processes.

Events with equal values cancel wherever they stand in the step, so added logging, another order of backward, renamed
modules and moved lines disturb nothing. What is left over is paired by what it is, and only then called a difference.
What leaves the job is held to more, since it matters under which name a value is saved.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from instep.record import events
from instep.record.diff.saved import Saved, unmatched
from instep.record.reader import EventChunk, EventReader

EVENTS_AT_ONCE = 1 << 15  # events read at a time
_MOST_WAITING = 1 << 17  # events that wait for their matches
_ODD = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93], np.uint64)
_ROW = np.dtype([("ids", "u4", 2), ("values", "u8", 4), ("position", "i8"), ("clock", "i8"), ("previous", "i8")])
_FLAGS = np.dtype(
    [("kept", "?"), ("ticks", "?"), ("coarse", "?"), ("leaves_job", "?"), ("identity", "u8"), ("kind", "u8")]
)


class UnmatchedEvent(NamedTuple):
    site: events.Site
    layout: str
    values: tuple[int, ...]
    order: tuple[int, int]  # how many events before it have a match, and how many have none
    clock: int  # how far into the step it is, in a way that the ranks of a job share
    previous: events.Site | None
    number: int  # its site's
    sources: list[int]  # the sites of operations that wrote its tensors, with values that the other run never had
    is_novel: bool  # the other run has its result nowhere among what is left of the step


class EventDifference(NamedTuple):
    """An event as each run had it, or one that only one of them had."""

    a: UnmatchedEvent | None
    b: UnmatchedEvent | None
    decisive: bool  # it alone shows that the runs diverge

    @property
    def event(self) -> UnmatchedEvent:
        return self.b or self.a  # type: ignore[return-value]

    @property
    def order(self) -> tuple[int, int]:
        return max(each.order for each in (self.a, self.b) if each)

    @property
    def is_novel(self) -> bool:
        """If not, a value has only changed its place."""
        return all(each.is_novel for each in (self.a, self.b) if each)

    def differs(self, column: int) -> bool:
        return bool(self.a and self.b and self.a.values[column] != self.b.values[column])


class PendingEvents:
    """One process's events of the present step that have found no match yet."""

    def __init__(self, stream: EventReader, keeps: Callable[[events.Site], bool]) -> None:
        self.stream, self._keeps = stream, keeps
        self._flags = np.zeros(0, _FLAGS)
        self._counts = np.zeros(0, np.int64)  # of each site's events in the steps that were compared
        self._unreadable: list[int] = []  # sites
        self.unread: set[int] = set()  # those of them that the caller has yet to take
        self.begin_step()

    def count(self, chunk: EventChunk) -> bool:
        """Whether anything in it leaves the job."""
        sites = self.stream.arrays(chunk)[0][:, events.SITE]
        self._add_sites()
        counts = np.bincount(sites, minlength=len(self._counts))
        self._counts += counts
        self.unread.update(site for site in self._unreadable if counts[site])
        return bool(counts[self._flags["leaves_job"]].any())

    def totals(self) -> Counter[str]:
        """By kind, with those that could not be read apart."""
        totals: Counter[str] = Counter()
        for site, count, kept in zip(self.stream.sites, self._counts.tolist(), self._flags["kept"], strict=False):
            totals["unreadable" if site.caveat == "unreadable" else site.kind] += count * bool(kept)
        return totals

    def begin_step(self) -> None:
        self.waiting = np.zeros(0, _ROW)
        self.overflowed = False
        self.saved_values = np.zeros(0, np.uint64)  # of all that waited at the end of the step
        self._links = np.zeros((0, 2), np.int64)
        self._ranks = np.zeros(0, np.int64)  # of each waiting event among all that are compared
        self._position = self._kept = self._clock = 0
        self._previous = -1

    def add(self, chunk: EventChunk) -> None:
        ids, values, links = self.stream.arrays(chunk)
        flags = self._flags[ids[:, events.SITE]]
        clocks = self._clock + np.cumsum(flags["ticks"]) - flags["ticks"]
        kept = np.flatnonzero(flags["kept"])
        rows = np.empty(len(kept), _ROW)
        rows["ids"], rows["values"], rows["clock"] = ids[kept], values[kept], clocks[kept]
        leaving = flags["leaves_job"][kept]  # these have no inputs, and only a match from the same line cancels one
        rows["values"][leaving, events.INPUTS] = flags["identity"][kept][leaving]
        rows["position"] = self._position + kept
        sites = np.concatenate([[self._previous], rows["ids"][:, events.SITE]])
        rows["previous"], self._previous = sites[:-1], int(sites[-1])
        self.waiting = np.concatenate([self.waiting, rows]) if len(self.waiting) else rows
        self._ranks = np.concatenate([self._ranks, np.arange(self._kept, self._kept + len(rows))])
        self._links = np.concatenate([self._links, links])
        self._position += len(ids)
        self._kept += len(rows)
        self._clock += int(np.count_nonzero(flags["ticks"]))

    def keep(self, chosen: np.ndarray | slice) -> None:
        self.waiting, self._ranks = self.waiting[chosen], self._ranks[chosen]

    def settle(self) -> None:
        """Bound what waits for the next round. The earliest events and the coarsest ones matter most."""
        if len(self.waiting) > _MOST_WAITING:
            self.overflowed = True
            chosen = self._flags["coarse"][self.waiting["ids"][:, events.SITE]]
            chosen[: _MOST_WAITING // 2] = True
            self.keep(np.flatnonzero(chosen)[:_MOST_WAITING])
        for end in (0, 1):
            self._links = self._links[_among(self._links[:, end], self.waiting["position"])][: 4 * _MOST_WAITING]

    def signatures(self, salt: str) -> np.ndarray:
        """Equal for equal values and salt, but told apart by how often they have come before."""
        plain = self.waiting["values"] @ _ODD + self._flags[salt][self.waiting["ids"][:, events.SITE]]
        order = np.argsort(plain, kind="stable")
        ordered = plain[order]
        plain[order] += (np.arange(len(plain)) - np.searchsorted(ordered, ordered)).astype(np.uint64) * _ODD[0]
        return plain

    def leftovers(self, other: "PendingEvents") -> list[UnmatchedEvent]:
        """One event of each site: the first whose result the other run never had, or else the first."""
        if not len(self.waiting):
            return []
        waiting, numbers = self.waiting, self.waiting["ids"][:, events.SITE]
        theirs = np.concatenate([other.waiting["values"][:, events.OUTPUTS], other.saved_values])
        novel = ~_among(waiting["values"][:, events.OUTPUTS], theirs)
        order = np.argsort(~novel, kind="stable")
        firsts = np.sort(order[np.unique(numbers[order], return_index=True)[1]])
        sources: dict[int, list[int]] = {index: [] for index in firsts.tolist()}
        readers, writers = np.searchsorted(waiting["position"], self._links).T
        wanted = _among(readers, firsts) & novel[writers]
        for reader, number in zip(readers[wanted].tolist(), numbers[writers[wanted]].tolist(), strict=True):
            sources[reader].append(number)
        sites, layouts = self.stream.sites, self.stream.layouts
        columns = (waiting[name][firsts].tolist() for name in ("ids", "values", "clock", "previous"))
        return [
            UnmatchedEvent(
                sites[site],
                layouts[layout],
                tuple(values),
                (rank - index, index),
                clock,
                sites[before] if before >= 0 else None,
                site,
                sources[index],
                bool(novel[index]),
            )
            for index, rank, (site, layout), values, clock, before in zip(
                sources, self._ranks[firsts].tolist(), *columns, strict=True
            )
        ]

    def saved(self) -> dict[int, Saved]:
        """By their place among the waiting."""
        numbers, values = self.waiting["ids"][:, events.SITE], self.waiting["values"]
        sites = {int(at): self.stream.sites[numbers[at]] for at in np.flatnonzero(self._flags["leaves_job"][numbers])}
        return {
            at: Saved(
                site.name,
                int(values[at, events.CONSTANTS]),
                int(values[at, events.INPUTS]),
                int(values[at, events.OUTPUTS]),
            )
            for at, site in sites.items()
            if site.kind == "saved"
        }

    def _add_sites(self) -> None:
        if new := self.stream.sites[(known := len(self._flags)) :]:
            flags = [
                (
                    self._keeps(site),
                    _advances_clock(site),
                    site.kind not in events.DEPTH_OF,
                    site.kind in ("saved", "converted"),
                    _salt(identity(site)),
                    _salt(site.kind),
                )
                for site in new
            ]
            self._flags = np.concatenate([self._flags, np.array(flags, _FLAGS)])
            self._counts = np.concatenate([self._counts, np.zeros(len(new), np.int64)])
            self._unreadable += [
                number for number, site in enumerate(new, known) if site.caveat == "unreadable" and self._keeps(site)
            ]


@dataclass
class StepDifferences:
    differences: list[EventDifference]  # in order
    overflowed: bool = False  # some events were never compared


def compare_step(a: PendingEvents, b: PendingEvents, step: int) -> StepDifferences:
    begun = False
    while a.stream.step == step or b.stream.step == step:
        chunks = a.stream.take(step, EVENTS_AT_ONCE), b.stream.take(step, EVENTS_AT_ONCE)
        leaving = a.count(chunks[0]) | b.count(chunks[1])
        if not begun:
            if chunks[0].values == chunks[1].values and not leaving and step not in (a.stream.step, b.stream.step):
                break
            begun = True
            a.begin_step()
            b.begin_step()
        a.add(chunks[0])
        b.add(chunks[1])
        _cancel(a, b)
    if not begun:
        return StepDifferences([])
    _cancel_saved(a, b)
    whole = a.stream.finished == b.stream.finished == step or bool(a.stream.end and b.stream.end)
    stepped = a.stream.finished == b.stream.finished == step
    differences = _pair(a.leftovers(b), b.leftovers(a), whole, stepped)
    return StepDifferences(sorted(differences, key=lambda each: each.order), a.overflowed and b.overflowed)


def _cancel(a: PendingEvents, b: PendingEvents) -> None:
    """Matches at the same site go first, so that of many equal tensors, such as zeros, the right one is left."""
    size = min(len(a.waiting), len(b.waiting))
    head = _equal_rows(a.waiting["values"][:size], b.waiting["values"][:size])
    tail = _equal_rows(a.waiting["values"][::-1][: size - head], b.waiting["values"][::-1][: size - head])
    for side in (a, b):
        side.keep(slice(head, len(side.waiting) - tail))
    for salt in ("identity", "kind"):
        if len(a.waiting) and len(b.waiting):
            ours, theirs = a.signatures(salt), b.signatures(salt)
            a.keep(~_among(ours, theirs))
            b.keep(~_among(theirs, ours))
    a.settle()
    b.settle()


def _cancel_saved(a: PendingEvents, b: PendingEvents) -> None:
    both = a.saved(), b.saved()
    for side, saved, kept in zip((a, b), both, unmatched(*both), strict=True):
        side.saved_values = np.array([each.value for each in saved.values()], np.uint64)
        side.keep(np.delete(np.arange(len(side.waiting)), sorted(saved.keys() - kept)))


def _equal_rows(ours: np.ndarray, theirs: np.ndarray) -> int:
    """How many there are before the first that differs."""
    differs = (ours != theirs).ravel()
    return int(differs.argmax()) // ours.shape[1] if differs.any() else len(ours)


def _salt(what: Hashable) -> int:
    return xxh3_64_intdigest(ascii(what).encode())


def _among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    if not len(others):
        return np.zeros(len(values), bool)
    ordered = np.sort(others)
    return ordered[np.searchsorted(ordered, values) % len(ordered)] == values


def _advances_clock(site: events.Site) -> bool:
    """Evaluation and loading are left out, since often only one rank does them."""
    return site.kind == "collective" or (site.kind != "op" and site.phase in ("forward", "backward"))


def identity(site: events.Site) -> Hashable:
    """The same in two versions of the code, wherever the line has moved."""
    return site.kind, site.phase, site.name, site.module, site.node, site.place.source.strip() if site.place else ""


def _by_name(site: events.Site) -> Hashable:
    return site.kind, site.phase, site.name


def _by_kind(site: events.Site) -> Hashable:
    alike = site.kind in ("input", "output", "gradient", "weights") or (site.kind == "saved" and is_state(site))
    return (site.kind, site.phase, site.decisive) if alike else None


def is_state(site: events.Site) -> bool:
    """It is, or may well be, state of the training that leaves the job."""
    return site.kind in ("saved", "converted", "variable") and (site.decisive or site.caveat == "undecided")


def _pair(
    ours: list[UnmatchedEvent], theirs: list[UnmatchedEvent], whole: bool, stepped: bool
) -> list[EventDifference]:
    """A step that was cut short lacks events, so only the surest pairs count in it."""
    differences = []
    for likeness in (identity, _by_name, _by_kind) if whole else (identity,):
        candidates: dict[Hashable, list[UnmatchedEvent]] = {}
        for event in reversed(theirs):
            candidates.setdefault(likeness(event.site), []).append(event)
        unpaired = []
        for event in ours:
            if (key := likeness(event.site)) is not None and candidates.get(key):
                match = candidates[key].pop()
                differences.append(EventDifference(event, match, _is_decisive(event, match, likeness is identity)))
            else:
                unpaired.append(event)
        ours = unpaired
        theirs = sorted((event for alike in candidates.values() for event in alike), key=lambda event: event.order)
    differences += [
        EventDifference(event, None, stepped and event.site.kind in ("gradient", "weights")) for event in ours
    ]
    return differences + [
        EventDifference(None, event, stepped and event.site.kind in ("gradient", "weights")) for event in theirs
    ]


def _is_decisive(a: UnmatchedEvent, b: UnmatchedEvent, same_line: bool) -> bool:
    if not (a.site.decisive and b.site.decisive) or (a.site.kind in ("op", "converted") and not same_line):
        return False
    if a.site.kind == "saved":
        return a.site.name == b.site.name and a.values[events.OUTPUTS] != b.values[events.OUTPUTS]
    if a.site.kind == "converted":  # they have no names, and the same values in another order may be the same result
        return a.is_novel and b.is_novel
    # Backward's kernels are handed workspaces and unused seeds, which hold anything. And operands are read in the order
    # of their memory, which is one of the constants.
    comparable = a.site.phase != "backward" and a.values[events.CONSTANTS] == b.values[events.CONSTANTS]
    inputs_differ = same_line and comparable and a.values[events.INPUTS] != b.values[events.INPUTS]
    return inputs_differ or a.values[events.OUTPUTS] != b.values[events.OUTPUTS]
