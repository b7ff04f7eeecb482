"""What is known of a step at which the ranks and the reference really differ."""

from dataclasses import dataclass, field
from functools import cached_property

from instep.check.scaling import events
from instep.check.scaling.analysis import differences
from instep.check.scaling.analysis.graphs import Graph
from instep.check.scaling.launch_events import Run
from instep.report.places import Place


@dataclass
class Cause:
    slug: str
    message: str
    places: list[tuple[Place | None, str]]  # each with its note, the one to blame first
    details: list[str] = field(default_factory=list)
    fix: str = ""  # if it can be more specific than the catalogue's
    op: events.Op | None = None  # the first operation that shows it


@dataclass
class Evidence:
    ranks: Run  # in float64, with this step traced
    reference: Run
    step: int
    turns: int
    devices: int

    @property
    def ours(self) -> tuple[events.Step, ...]:
        return self.ranks.steps[self.step]

    @property
    def theirs(self) -> tuple[events.Step, ...]:
        return self.reference.steps[self.step]

    @property
    def party(self) -> str:
        return "rank" if self.ranks.world > 1 else "replica"

    @cached_property
    def difference(self) -> differences.Difference:
        return differences.worst(self.ours, self.theirs)

    @cached_property
    def graphs(self) -> list[Graph]:
        """One for each of the reference's backward passes, if those can be paired with the ranks'."""
        count = self.theirs[0].backwards
        if count != self.turns * self.ours[0].backwards:
            return []
        return [Graph(self.ranks, self.reference, turn, self.turns, self.devices) for turn in range(count)]

    @property
    def stretch(self) -> events.Sizes | None:
        return stretch_of(self.reference)


def stretch_of(reference: Run) -> events.Sizes | None:
    """Set where the reference was given other batches than the script would load for one process."""
    return next((each for each in reference.of(events.Sizes) if each.own != each.joined), None)


def place_of(op: events.Op) -> Place | None:
    return op.stack[0] if op.stack else None
