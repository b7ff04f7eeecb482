"""Each step's difference in both precisions, and what it means if none of them is a fault."""

import math
from dataclasses import dataclass

from instep.check.scaling.analysis import NoVerdict, differences
from instep.check.scaling.analysis.differences import GradientDifference
from instep.check.scaling.launch_events import ScalingRecords
from instep.instrument import precision
from instep.report import phrases
from instep.report.places import line

# A gradient was nothing but rounding if it shrinks this much in float64, and the two sides were this far apart.
_VANISHED = 1e-4
_FAR_APART = 0.01


class ZeroGradients(NoVerdict):
    """An optimizer had nothing else in any step, of which `step` is the first."""

    def __init__(self, step: int, reason: str) -> None:
        super().__init__(reason)
        self.step = step


@dataclass(frozen=True)
class Measure:
    step: int
    native: GradientDifference  # in the script's own precision
    float64: GradientDifference

    @property
    def is_blank(self) -> bool:
        has_vanished = self.float64.norm < _VANISHED * self.native.norm and self.native.size > _FAR_APART
        return self.float64.is_blank or has_vanished

    @property
    def nature(self) -> precision.Nature:
        return precision.nature(self.native.size, self.float64.size)

    @property
    def is_fault(self) -> bool:
        return self.float64.is_finite and not self.is_blank and self.nature == "fault"


def of_steps(ranks: ScalingRecords, reference: ScalingRecords, steps: int) -> list[GradientDifference]:
    ours, theirs = ranks.steps[:steps], reference.steps[:steps]
    if min(len(ours), len(theirs)) < steps:
        raise NoVerdict("the script takes fewer steps when it is replayed")
    return [differences.worst(*pair) for pair in zip(ours, theirs, strict=True)]


def paired(native: list[GradientDifference], float64: list[GradientDifference]) -> list[Measure]:
    return [Measure(step, *pair) for step, pair in enumerate(zip(native, float64, strict=True))]


def first_fault(measures: list[Measure]) -> Measure | None:
    return next((each for each in measures if each.is_fault), None)


def largest(measures: list[Measure], ranks: ScalingRecords) -> Measure:
    """Of steps that show no fault. It raises unless they could have shown one, for each optimizer."""
    records = [each[0] for each in ranks.steps]
    for each in measures:
        if not (each.float64.is_finite and math.isfinite(each.native.size)):
            where = line(records[each.step].backward_at)
            raise NoVerdict(f"the gradient from {where} is not finite at step {each.step}")
    nonzero = [each for each in measures if not each.is_blank]
    for each in measures:
        if not any(records[other.step].number == records[each.step].number for other in nonzero):
            if not any(step.gradients["final"] for step in ranks.steps[each.step]):
                raise NoVerdict(
                    f"no parameter of the optimizer made at {line(records[each.step].made_at)} has a gradient; "
                    "if a wrapper such as FSDP replaces the parameters, make the optimizer after it"
                )
            raise ZeroGradients(
                each.step, f"every gradient from {line(records[each.step].backward_at)} is zero, which proves nothing"
            )
    worst = max(nonzero, key=lambda each: (each.nature != "rounding", each.native.size))
    if worst.native.size > precision.MOST_ROUNDING:
        raise NoVerdict(
            f"the gradients agree in float64, but differ by {phrases.percent(worst.native.size)} in the script's own "
            "precision"
        )
    return worst
