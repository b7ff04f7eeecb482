"""One rank's trace excerpt, decoded."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import msgspec

from instep.guard import events
from instep.guard.events import Collective, MarkerSite, Snapshot
from instep.guard.messages import TraceExcerpt
from instep.report import Location
from instep.report.places import Place

_SIZELESS = ("all_to_all", "barrier", "monitored_barrier", "init_process_group", "new_group")


@dataclass(frozen=True)
class IssuedCall:
    """A collective, at a position in a timeline."""

    at: int
    call: Collective
    index: int
    size: int

    @property
    def word(self) -> tuple[int, int]:
        return self.call.channel.key, self.call.signature | self.size

    def __str__(self) -> str:
        call = self.call
        parts = [] if call.op in _SIZELESS else [f"{call.dtype}[{self.size}]"]
        parts += [call.reduce] if call.reduce not in ("", "SUM") else []
        parts += [f"root {call.root}"] if call.root is not None else []
        if call.channel.pair:
            parts.append(
                "to {1}".format(*call.channel.members) if call.op == "send" else f"from {call.channel.members[0]}"
            )
        return f"{call.op}({', '.join(parts)})"


class Sites:
    """The sites of all the sources that some trace excerpts hold. A site is known by the code of its UNTAKEN marker."""

    def __init__(self, *excerpts: TraceExcerpt) -> None:
        self._sources = {source.key: source for excerpt in excerpts for source in excerpt.sources}
        self._decoded: dict[int, list[MarkerSite]] = {}
        self._muted = {events.marker(each.source, each.region, 0) for excerpt in excerpts for each in excerpt.muted}

    def __getitem__(self, code: int) -> MarkerSite:
        key, number = events.site_of(code)
        if key not in self._decoded:
            self._decoded[key] = msgspec.msgpack.decode(self._sources[key].sites, type=list[MarkerSite])
        return self._decoded[key][number]

    def lineage(self, code: int) -> Iterator[int]:
        """A marker's site, and those around it up to its function."""
        key, number = events.site_of(code)
        while number >= 0:
            yield (site := events.marker(key, number, 0))
            number = self[site].parent

    def is_muted(self, code: int) -> bool:
        """Whether any rank switched this marker off, in which case no rank's hits of it can be compared."""
        return not self._muted.isdisjoint(self.lineage(code))

    def is_in_function_of(self, code: int, places: Iterable[Place]) -> bool:
        """Whether a marker lies in a function that has one of these lines, or in no function."""
        *_, function = self.lineage(code)
        (key, number), (first, last) = events.site_of(function), self[function].span
        return not number or any(each.file == self._sources[key].file and first <= each.line <= last for each in places)

    def location(self, code: int, note: str = "") -> Location:
        site, file = self[code], self._sources[events.site_of(code)[0]].file
        return Location.at(Place(file, site.line, "", site.source, site.columns), note)


class Timeline:
    def __init__(self, excerpt: TraceExcerpt) -> None:
        events = array("q", excerpt.events)
        self.excerpt, self.rank = excerpt, excerpt.rank
        self.codes: list[int] = events[::2].tolist()
        self.values: list[int] = events[1::2].tolist()
        self.snapshot = excerpt.snapshot or Snapshot()
        self.end = len(self.codes)  # what lies beyond is an effect of the fault, and no evidence of it
        self._calls = {call.number: call for call in excerpt.calls}

    def positions(self, tag: int, start: int = 0, stop: int | None = None) -> list[int]:
        codes = self.codes
        return [at for at in range(start, self.end if stop is None else stop) if codes[at] & ~events.BODY == tag]

    @cached_property
    def issues(self) -> list[IssuedCall]:
        return [
            IssuedCall(at, self._calls[events.call_of(self.codes[at])], self.codes[at] & events.INDEX, self.values[at])
            for at in self.positions(events.ISSUE, stop=len(self.codes))
        ]

    def issue(self, channel: int, index: int) -> IssuedCall | None:
        found = (each for each in reversed(self.issues) if each.index == index and each.call.channel.key == channel)
        return next(found, None)

    def step_at(self, position: int) -> int:
        steps = self.positions(events.STEP, stop=position)
        return self.values[steps[-1]] if steps else self.excerpt.step

    def tallies_at(self, position: int) -> Counter[int]:
        return Counter(self.excerpt.tallies) + Counter(code for code in self.codes[:position] if code <= events.BODY)


def where(place: Place) -> str:
    location = Location.at(place)
    return f"{location.file}:{location.line}"


def describe(issue: IssuedCall, module: str = "") -> str:
    """A collective and what issued it, such as 'all_reduce(float32[64]), from Norm in backward, at train.py:17'."""
    call = issue.call
    source = {
        "bucket": "a gradient bucket of DDP",
        "wrapper": "from DDP itself",
        "backward": f"from {call.via} in backward" if call.via else "in backward",
    }.get(call.origin, call.via and f"from {call.via}")
    inside = module if module and call.origin == "user" else ""
    return ", ".join(
        filter(
            None, [str(issue), source, inside and f"in {inside}", f"at {where(call.stack[0])}" if call.stack else ""]
        )
    )
