"""Compares what the optimizers make of gradients that agree."""

import math

from instep.check.scaling.analysis.traced_step import ScalingCause
from instep.check.scaling.layouts.analysis.gradients import IterationGradients, is_close, norm
from instep.instrument import precision
from instep.report import phrases
from instep.report.places import Place

_SAME_UPDATE = 1e-3  # Adam magnifies the rounding of a gradient that is nearly zero
_SMALLEST_SHARE = 1e-4  # of the whole gradient, below which a piece's update may be mostly that


def common_rate_factor(gradients: IterationGradients) -> float | None:
    """By which all the ranks' learning rates differ from one process's, if they all do alike."""
    rates = [(each.ours.settings.get("lr", 0), each.theirs.settings.get("lr", 0)) for each in gradients.pieces]
    factors = [ours / theirs if theirs else math.inf if ours else 1 for ours, theirs in rates]
    return factors[0] if factors and all(is_close(factors[0], each) for each in factors) else None


def other_setting(gradients: IterationGradients, optimizer_at: Place | None) -> ScalingCause | None:
    """One that only some parameters or ranks have. One for all of them may be meant for the larger batch."""
    for name in dict.fromkeys(name for each in gradients.pieces for name in each.ours.settings):
        pairs = [(each, each.ours.settings.get(name), each.theirs.settings.get(name)) for each in gradients.pieces]
        by_expected: dict[float | None, float | None] = {}
        for step, ours, theirs in sorted(pairs, key=lambda each: each[1] != each[2]):
            if by_expected.setdefault(theirs, ours) != ours and ours is not None and theirs is not None:
                where = f"`{step.part.name}` on rank {step.part.piece.rank}"
                message = f"`{name}` is {ours:g} for {where} at step {gradients.number}, and {theirs:g} on one process"
                fix = "give every stage and shard the settings and the schedule that its parameter has on one process"
                return ScalingCause("setting-differs", message, [(optimizer_at, "")], fix=fix)
    return None


def other_update(gradients: IterationGradients, step_at: Place | None) -> ScalingCause | None:
    if any(each.ours.settings != each.theirs.settings for each in gradients.pieces):
        return None
    for step in gradients.pieces:
        (before, expected_before), (after, expected_after) = step.weights("before"), step.weights("after")
        expected = expected_after - expected_before
        difference, is_telling = norm(after - before - expected), norm(step.expected) > _SMALLEST_SHARE * step.whole
        if is_telling and difference > max(_SAME_UPDATE * norm(expected), precision.FLOAT64_NOISE * norm(before)):
            size = phrases.percent(difference / (norm(expected) or difference))
            message = (
                f"the gradient of `{step.part.name}` is right, but its update differs by {size} from the "
                "single-process one"
            )
            return ScalingCause("update-differs", message, [(step_at, "")])
    return None
