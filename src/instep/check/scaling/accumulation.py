"""For a script that accumulates more on fewer ranks: whether it matters which samples share a micro-batch.

Its reference accumulates the very micro-batches that the ranks had, so a mean over each of them agrees with the ranks.
Here the reference gets other micro-batches, which leaves a rightly weighted gradient as it is.
"""

from contextlib import suppress

from instep.check.scaling import events
from instep.check.scaling.analysis import NoVerdict, measures, micro_batches, pairing, wording
from instep.check.scaling.analysis.differences import GradientDifference
from instep.check.scaling.analysis.traced_step import ScalingCause, TracedStep
from instep.check.scaling.launch_events import ScalingRecords
from instep.check.scaling.launches import ReplayLauncher
from instep.report import Finding

_MOST_STEPS = 4  # counts that depend on the samples differ within these
_LEAST_DIFFERENCE = 1e-4  # between gradients, that is worth two launches in float64; float32 rounds by less


def findings(launcher: ReplayLauncher, ranks: ScalingRecords, reference: ScalingRecords) -> list[Finding]:
    """The comparison has passed, and that stands if the script cannot take other micro-batches."""
    with suppress(NoVerdict):
        if launcher.config.micro_batches > 1:
            return _with_joined_micro_batches(launcher, ranks)
        if launcher.config.batch_source == "loader" and pairing.cuts_its_batches(ranks, reference):
            return _with_another_order(launcher, ranks)
    return []


def _with_joined_micro_batches(launcher: ReplayLauncher, ranks: ScalingRecords) -> list[Finding]:
    config = launcher.config
    joined = launcher.reference(joins_all=True, steps=min(config.steps, _MOST_STEPS))
    if joined.of(events.Unjoinable) or not (first := _first_difference(ranks, joined)):
        return []
    step, native = first
    every_time = ranks.steps[step] * config.micro_batches
    if config.batch_source == "rows" and not pairing.same_inputs(every_time, joined.steps[step]):
        return []
    ours, theirs = launcher.both(joins_all=True, float64=True, traced=step, steps=step + 1)
    cause = micro_batches.mean_when_joined(
        TracedStep(ours, theirs, step, config.micro_batches, ranks.world, joins_all=True)
    )
    return _confirmed(cause, measures.Measure(step, native, measures.of_steps(ours, theirs, step + 1)[step]), ranks)


def _with_another_order(launcher: ReplayLauncher, ranks: ScalingRecords) -> list[Finding]:
    """The script cuts its batch into micro-batches itself. Random values might not follow their samples."""
    interleaved = not launcher.config.interleaved
    other = launcher.reference(interleaved=interleaved, steps=min(launcher.config.steps, _MOST_STEPS))
    has_draws = any(other.of(kind) for kind in (events.Unjoinable, events.JoinedDraw, events.AssumedJoin))
    if has_draws or not (first := _first_difference(ranks, other)):
        return []
    step, native = first
    ours = launcher.reference(float64=True, traced=step, steps=step + 1)
    theirs = launcher.reference(interleaved=interleaved, float64=True, traced=step, steps=step + 1)
    cause = micro_batches.mean_when_regrouped(ours, theirs)
    return _confirmed(cause, measures.Measure(step, native, measures.of_steps(ours, theirs, step + 1)[step]), ranks)


def _first_difference(ranks: ScalingRecords, reference: ScalingRecords) -> tuple[int, GradientDifference] | None:
    found = enumerate(measures.of_steps(ranks, reference, min(len(ranks.steps), len(reference.steps))))
    return next(((step, each) for step, each in found if each.size > _LEAST_DIFFERENCE), None)


def _confirmed(cause: ScalingCause | None, measure: measures.Measure, ranks: ScalingRecords) -> list[Finding]:
    if cause is None or not measure.is_fault:
        return []
    return [wording.fault(cause, measure.step, ranks.world, (measure.native, measure.float64))]
