"""What is tried, in order, when the gradients differ in float64, before a line is blamed.

Each entry of `REMEDIES` returns None if it does not apply, a `Rerun` if it has changed the launches so that they are
fairer, or the findings. It raises NoVerdict if the difference may be the comparison's own. No change is made twice.
"""

from collections.abc import Callable
from dataclasses import dataclass

from instep.check.scaling import controls, events
from instep.check.scaling.analysis import (
    NoVerdict,
    blame,
    differences,
    divisors,
    graphs,
    measures,
    pairing,
    settings,
    wording,
)
from instep.check.scaling.analysis.differences import RankSteps
from instep.check.scaling.experiment import Experiment
from instep.check.scaling.launch_events import ScalingRecords
from instep.instrument import precision
from instep.report import Finding, phrases
from instep.report.places import line


@dataclass(frozen=True)
class Rerun:
    """The comparison begins again from these."""

    ranks: ScalingRecords
    reference: ScalingRecords
    no_pass: str = ""  # why the change may hide a fault


@dataclass(frozen=True)
class Agreement:
    """None of these steps shows a fault."""

    measures: list[measures.Measure]


Explanation = Rerun | Agreement | list[Finding]


def _override_batch_size(experiment: Experiment) -> Rerun | None:
    reference = experiment.references.with_joined_batch_size(experiment.reference)
    if reference and not controls.is_same(reference, experiment.reference, experiment.steps):
        return Rerun(experiment.ranks, reference)
    if reference:
        experiment.launcher.change(batch_size_override=None)
    return None


def _undo_the_swap(experiment: Experiment) -> Agreement | None:
    return None if measures.first_fault(experiment.plain_measures) else Agreement(experiment.plain_measures)


def _allow_for_the_learning_rate(experiment: Experiment) -> list[Finding] | None:
    ours, theirs = experiment.ranks64.steps, experiment.reference64.steps
    faults = (each for each in experiment.plain_measures if each.is_fault)
    if all(settings.compensates(ours[each.step][0], theirs[each.step][0], each.float64.factor) for each in faults):
        return [wording.compensated(ours[0][0], experiment.devices)]
    return None


def _interleave_the_samples(experiment: Experiment) -> Rerun | None:
    """A script that deals its batch by `[rank::world_size]` may count on that order, as in groups of completions."""
    launcher, step = experiment.launcher, experiment.fault.step
    draws_for_rows = launcher.config.batch_source == "rows" and experiment.reference64.of(events.JoinedDraw)
    if (
        launcher.config.interleaved
        or not experiment.shift
        or not (draws_for_rows or graphs.gathers(experiment.ranks64))
    ):
        return None
    reference = experiment.references.tried(experiment.steps, interleaved=True, float64=True)
    if reference is None or controls.is_same(reference, experiment.reference64, step + 1):
        return None
    left = differences.worst(experiment.ranks64.steps[step], reference.steps[step])
    if not (left.size <= precision.FLOAT64_NOISE or left.factor):
        return None
    launcher.change(interleaved=True)
    return Rerun(experiment.ranks, launcher.reference())


def _require_the_same_inputs(experiment: Experiment) -> None:
    controls.refuse_unjoinable_values(experiment.launcher, experiment.ranks64, experiment.reference64)
    step, config = experiment.fault.step, experiment.launcher.config
    ours, theirs = experiment.ranks64.steps[step], experiment.reference64.steps[step]
    if (config.batch_source == "rows" or config.micro_batches > 1) and not pairing.same_inputs(ours, theirs):
        raise _unrecorded(ours)


def _require_float64(experiment: Experiment) -> None:
    fault = experiment.fault
    rounded = experiment.ranks64.feature("lower-precision") or experiment.reference64.feature("lower-precision")
    if rounded and not precision.stays_put(fault.native.size, fault.float64.size):
        where = line(rounded.place)
        raise NoVerdict(
            f"the gradients differ by {phrases.percent(fault.float64.size)}, and {where} does not run in float64"
        )


def _make_draws_constant(experiment: Experiment) -> Rerun | None:
    """Equal draws suit any order of the samples, but would hide a fault that comes from a drawn mask."""
    if not (draws := controls.misplaced_noise(experiment.launcher, experiment.reference64)):
        return None
    experiment.launcher.change(constant_draws=frozenset(each.site for each in draws))
    masks = (line(each.place) for each in draws if not each.is_normal)
    reasons = (
        f"at {where} random values are generated for a batch that one process holds in a different order"
        for where in masks
    )
    return Rerun(*experiment.launcher.both(), no_pass=next(reasons, ""))


def _require_sample_draws_in_place(experiment: Experiment) -> None:
    controls.refuse_misplaced_sample_draws(experiment.launcher, experiment.reference64)


def _require_a_complete_recording(experiment: Experiment) -> None:
    """Swap the ranks' batches. A gather lets a loss depend on which rank has which batch, so allow for that too."""
    if controls.is_same(experiment.swapped64, experiment.ranks64, experiment.steps):
        return
    plain, shift = experiment.traced.ranks, experiment.shift
    if not (graphs.gathers(plain) and graphs.differ_only_by_gathering(plain, experiment.traced_ranks(shift), shift)):
        raise _unrecorded(experiment.traced.ours)


def _fix_annealed_weights(experiment: Experiment) -> Rerun | None:
    if not (weights := controls.annealed_weights(experiment.launcher, experiment.recording, experiment.traced)):
        return None
    experiment.launcher.change(fixed_factors=weights)
    return Rerun(*experiment.launcher.both())


def _rescale_constant_divisors(experiment: Experiment) -> Rerun | None:
    if experiment.launcher.config.rescaled or not (found := divisors.find(experiment.traced)):
        return None
    experiment.launcher.change(rescaled={each.site: each.factor for each in found})
    doubt = next((each.doubt for each in found if each.doubt), "")
    return Rerun(experiment.ranks, experiment.launcher.reference(), no_pass=doubt)


REMEDIES: tuple[Callable[[Experiment], Explanation | None], ...] = (
    _override_batch_size,
    _undo_the_swap,
    _allow_for_the_learning_rate,
    _interleave_the_samples,
    _require_the_same_inputs,
    _require_float64,
    _make_draws_constant,
    _require_sample_draws_in_place,
    _require_a_complete_recording,
    _fix_annealed_weights,
    _rescale_constant_divisors,
)


def explain(experiment: Experiment) -> Explanation:
    """What the first remedy that applies gives, or else the fault with its cause."""
    for remedy in REMEDIES:
        if (result := remedy(experiment)) is not None:
            return result
    fault = experiment.fault
    cause = blame.cause_of(experiment.traced)
    return [wording.fault(cause, fault.step, experiment.ranks.world, (fault.native, fault.float64))]


def _unrecorded(ranks: RankSteps) -> NoVerdict:
    where = line(ranks[0].backward_at)
    return NoVerdict(f"the loss at {where} depends on an input that differs between ranks and could not be recorded")
