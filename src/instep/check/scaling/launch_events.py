"""The `scaling` events of one launch, sorted by rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from instep.check.scaling import events as scaling_events
from instep.instrument.log import Reader

E = TypeVar("E")


@dataclass
class ScalingProcess:
    rank: int
    path: Path
    events: list[scaling_events.ScalingEvent]


@dataclass
class ScalingRecords:
    world: int
    processes: list[ScalingProcess]  # ranks and their workers

    @classmethod
    def read(cls, directory: Path, lineages: Sequence[str]) -> "ScalingRecords":
        processes = []
        for path in sorted(directory.glob(f"*{scaling_events.SUFFIX}")):
            events = list(Reader(path, scaling_events.ScalingEvent))
            name = f"{events[0].lineage}/" if events else ""
            processes += [
                ScalingProcess(rank, path, events) for rank, own in enumerate(lineages) if name.startswith(f"{own}/")
            ]
        return cls(len(lineages), processes)

    def of(self, kind: type[E], rank: int | None = None) -> list[E]:
        chosen = (process for process in self.processes if rank in (None, process.rank))
        return [event for process in chosen for event in process.events if isinstance(event, kind)]

    def by_rank(self, kind: type[E]) -> list[list[E]]:
        return [self.of(kind, rank) for rank in range(self.world)]

    def feature(self, name: str) -> scaling_events.Feature | None:
        return next((each for each in self.of(scaling_events.Feature) if each.name == name), None)

    @property
    def steps(self) -> list[tuple[scaling_events.OptimizerStep, ...]]:
        """For each step that every rank took, what each recorded of it."""
        return list(zip(*self.by_rank(scaling_events.OptimizerStep), strict=False))
