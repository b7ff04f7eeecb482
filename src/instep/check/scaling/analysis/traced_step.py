"""What is known of a step at which the ranks and the reference really differ."""

import os
from dataclasses import dataclass, field
from functools import cached_property

from instep.check.scaling import events
from instep.check.scaling.analysis import differences
from instep.check.scaling.analysis.graphs import MatchedGraph
from instep.check.scaling.launch_events import ScalingRecords
from instep.report.places import Place


@dataclass
class ScalingCause:
    slug: str
    message: str
    places: list[tuple[Place | None, str]]  # each with its note, the one to blame first
    details: list[str] = field(default_factory=list)
    fix: str = ""  # if it can be more specific than the catalogue's
    op: events.TracedOp | None = None  # the first operation that shows it


@dataclass
class TracedStep:
    ranks: ScalingRecords  # in float64, with this step traced
    reference: ScalingRecords
    step: int
    micro_batches: int
    devices: int
    batch_size_lines: frozenset[tuple[str, int]] = frozenset()  # the files and lines that read it
    literal_divisors: frozenset[tuple[str, int, float]] = frozenset()  # each after its file and line
    joins_all: bool = False  # as in the reference's config

    @property
    def ours(self) -> tuple[events.OptimizerStep, ...]:
        return self.ranks.steps[self.step]

    @property
    def theirs(self) -> tuple[events.OptimizerStep, ...]:
        return self.reference.steps[self.step]

    @property
    def unit(self) -> str:
        return "rank" if self.ranks.world > 1 else "replica"

    @cached_property
    def difference(self) -> differences.GradientDifference:
        return differences.worst(self.ours, self.theirs)

    @cached_property
    def graphs(self) -> list[MatchedGraph]:
        """One for each of the reference's backward passes, if those can be paired with the ranks'."""
        count = self.theirs[0].backwards
        if count != self.micro_batches * self.ours[0].backwards:
            return []
        return [
            MatchedGraph(self.ranks, self.reference, micro_batch, self.micro_batches, self.devices, self.joins_all)
            for micro_batch in range(count)
        ]

    def reads_batch_size(self, op: events.TracedOp) -> bool:
        return any((os.path.abspath(each.file), each.line) in self.batch_size_lines for each in op.stack[:1])

    def has_literal_divisor(self, op: events.TracedOp) -> bool:
        found = ((os.path.abspath(each.file), each.line, number) for each in op.stack[:1] for number in op.numbers)
        return op.library is None and not self.literal_divisors.isdisjoint(found)

    @property
    def batch_growth(self) -> events.BatchSizes | None:
        return batch_growth_of(self.reference)


def batch_growth_of(reference: ScalingRecords) -> events.BatchSizes | None:
    """Set where the reference was given other batches than the script would load for one process."""
    return next((each for each in reference.of(events.BatchSizes) if each.own != each.joined), None)


def place_of(op: events.TracedOp) -> Place | None:
    return op.stack[0] if op.stack else None
