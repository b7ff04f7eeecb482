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
    differing = [at for at, (a, b) in enumerate(zip(mine.before, theirs.before, strict=True)) if a != b]
    has_initial = mine.initial and theirs.initial
    learnt = [at for at in differing if mine.since[0] >= 0 or (has_initial and mine.initial[at] == theirs.initial[at])]
    buffers = [replica_set.parameters[at] for at in learnt or differing]
    names, began_equal = [each.name for each in buffers], bool(learnt)
    locations = []
    if began_equal:
        spans = [writers.since(side.timeline, each.since[0]) for side, each in zip(sides, pairs[-1], strict=False)]
        alignment = align(sides[0].timeline, sides[1].timeline)
        locations = writers.find(alignment, sides, spans, "weights", writers.to_buffers(names))[1]
    if wrapped := buffers[0].wrapped:
        locations.append(Location.at(wrapped, "this DDP does not broadcast buffers"))
    elif made := buffers[0].made:
        locations.append(Location.at(made, "nothing makes this module's buffers equal"))
    finding = catalogue.finding(
        "buffers-differ",
        f"the buffer `{names[0]}` on {sides[0]} "
        + (
            f"diverged from {sides[1]} by step {mine.step}" if began_equal else f"was never equal to that on {sides[1]}"
        ),
        ranks=sides[0].ranks,
        step=mine.step,
        locations=locations,
        details=[f"the same goes for {phrases.names(names[1:])}"] if names[1:] else [],
    )
    if replica_set.kind == "scalars" or not began_equal:
        finding.severity = "note"
        finding.details.append("it may be per-rank on purpose; a checkpoint will hold only the saving rank's copy")
    elif replica_set.kind == "statistics":
        finding.severity = "warning"
        finding.details.append("training is not affected, but each rank evaluates and saves its own running statistics")
        finding.fix = (
            "use nn.SyncBatchNorm, or average the running statistics over the ranks before you evaluate or save"
        )
    elif mine.is_early:
        finding.severity = "warning"
        finding.details.append(
            "it is no fault if the script makes them equal between the step and the next forward pass"
        )
    return finding
