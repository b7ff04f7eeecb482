"""The events of one `check` launch, sorted by rank."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from instep.check.events import Born, Event, Joined, Length, ProbeFailed

E = TypeVar("E")


@dataclass
class ProcessEvents:
    lineage: str
    events: list[Event]

    def of(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]


@dataclass
class Rank(ProcessEvents):
    number: int = 0
    helpers: list[ProcessEvents] = field(default_factory=list)  # its workers, and whatever else it started

    def everywhere(self, kind: type[E]) -> Iterator[E]:
        for process in (self, *self.helpers):
            yield from process.of(kind)

    @property
    def lengths(self) -> dict[int, int]:
        """What `len()` gave the script, for each loader."""
        return {event.loader: event.length for event in self.of(Length)}


@dataclass
class Run:
    processes: list[ProcessEvents]
    ranks: list[Rank]

    @classmethod
    def sort(cls, files: Iterable[list[Event]]) -> "Run":
        """A rank is a process that joined a group, or one that the launcher started if nothing below it did."""
        born = [(events[0], events) for events in files if events and isinstance(events[0], Born)]
        processes = sorted(
            (ProcessEvents(first.lineage, events) for first, events in born), key=lambda each: each.lineage
        )
        joined = {each.lineage: join.rank for each in processes for join in each.of(Joined)[:1]}
        started = {first.lineage: first.rank for first, _ in born if first.rank is not None}
        numbers = {**started, **joined} if joined.keys() <= started.keys() else joined
        ranks = {}
        for process in processes:
            if (number := numbers.get(process.lineage)) is not None and number not in ranks:
                helpers = [each for each in processes if each.lineage.startswith(process.lineage + "/")]
                ranks[number] = Rank(process.lineage, process.events, number, helpers)
        return cls(processes, [ranks[number] for number in sorted(ranks)])

    @property
    def damage(self) -> str | None:
        """Why these events do not tell all that the script did."""
        if failed := self.everywhere(ProbeFailed):
            return f"instep could not observe the script, which is a defect of instep's to report: {failed[0].text}"
        world = max((each.world for each in self.everywhere(Joined)), default=0)
        return f"only {len(self.ranks)} of the {world} ranks could be observed" if len(self.ranks) < world else None

    def everywhere(self, kind: type[E]) -> list[E]:
        return [event for process in self.processes for event in process.of(kind)]
