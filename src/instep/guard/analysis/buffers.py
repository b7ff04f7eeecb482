"""Explains buffers that differ between the replicas of a model."""

from collections.abc import Sequence

from instep.guard import events
from instep.guard.analysis import writers
from instep.guard.analysis.alignment import align
from instep.guard.analysis.rank_groups import RankGroup
from instep.guard.events import ReplicaSet, Sample
from instep.report import Finding, Location, catalogue, phrases


def explain(replica_set: ReplicaSet, pairs: list[tuple[Sample, Sample]], sides: Sequence[RankGroup]) -> Finding | None:
    """`pairs` ends with the first samples that differ. None if that was only after training."""
    mine, theirs = pairs[-1]
    if mine.part == events.FINAL:
        return None
    buffers = [each for each, a, b in zip(replica_set.parameters, mine.before, theirs.before, strict=True) if a != b]
    names, began_equal = [each.name for each in buffers], mine.since[0] >= 0
    locations = []
    if began_equal:
        spans = [writers.since(side.timeline, each.since[0]) for side, each in zip(sides, pairs[-1], strict=False)]
        alignment = align(sides[0].timeline, sides[1].timeline)
        locations = writers.find(alignment, sides, spans, "weights", writers.to_buffers(names))[1]
    if wrapped := buffers[0].wrapped:
        locations.append(Location.at(wrapped, "this DDP does not broadcast buffers"))
    finding = catalogue.finding(
        "buffers-differ",
        f"the buffer `{names[0]}` on {sides[0]} "
        + (f"diverged from {sides[1]} by step {mine.step}" if began_equal else f"never equalled that on {sides[1]}"),
        ranks=sides[0].ranks,
        step=mine.step,
        locations=locations,
        details=[f"the same goes for {phrases.names(names[1:])}"] if names[1:] else [],
    )
    if replica_set.kind == "scalars" or not began_equal:
        finding.severity = "note"
        finding.details.append("it may be meant as each rank's own; a checkpoint will hold only the saving rank's")
    return finding
