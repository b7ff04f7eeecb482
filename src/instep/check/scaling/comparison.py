"""The order of the experiments. A healthy script takes four launches; only a difference takes more."""

import math
from dataclasses import dataclass

from instep.check import answer as answers
from instep.check.scaling import controls, events
from instep.check.scaling.analysis import NoVerdict, blame, differences, forward, pairing, settings, wording
from instep.check.scaling.analysis.differences import Difference
from instep.check.scaling.analysis.evidence import Evidence, stretch_of
from instep.check.scaling.launch_events import Run
from instep.check.scaling.launches import Launcher
from instep.check.scaling.references import References
from instep.instrument import precision
from instep.report import Finding, phrases
from instep.report.places import line

_VANISHED = 1e-4  # a gradient that shrinks this much in float64 was nothing but rounding


@dataclass(frozen=True)
class _Measure:
    step: int
    narrow: Difference  # in the script's own precision
    wide: Difference

    @property
    def is_blank(self) -> bool:
        return self.wide.is_blank or (self.wide.norm < _VANISHED * self.narrow.norm and self.narrow.size > 0.01)

    @property
    def is_fault(self) -> bool:
        return (
            self.wide.is_finite and not self.is_blank and precision.nature(self.narrow.size, self.wide.size) == "fault"
        )


class Comparison:
    """`run` adds findings to the answer, and raises NoVerdict unless the question is answered."""

    def __init__(self, launcher: Launcher, devices: int, answer: answers.Answer) -> None:
        self._launcher, self._devices, self._answer = launcher, devices, answer
        self._unexplained: _Measure | None = None

    def run(self) -> None:
        self._recording = self._launcher.record()
        self._launcher.change(steps=pairing.steps_together(self._recording))
        if not self._steps:
            raise NoVerdict("the script took no step when it was recorded")
        self._references = References(self._launcher, self._recording)
        self._reference = self._references.first()
        told = self._launcher.orders.told
        try:
            self._answer.findings += self._gradients(self._recording, self._reference)
        except NoVerdict as reason:
            if not (seen := self._unexplained):
                raise
            size = f"{seen.wide.size:.1e} away from one process's in float64 at step {seen.step}"
            raise NoVerdict(f"the gradient is {size}, but the comparison may be the cause: {reason}") from None
        self._launcher.change(told=told)  # the settings are judged from the first reference
        self._answer.findings += self._settings()
        party = "rank" if self._recording.world > 1 else "replica"
        self._answer.examined = answers.evidence(**{party: self._devices}, step=self._steps)

    @property
    def _steps(self) -> int:
        return self._launcher.orders.steps

    def _gradients(self, ranks: Run, reference: Run) -> list[Finding]:
        narrow = self._differences(ranks, reference)
        if not any(each.size for each in narrow):
            measures = [_Measure(step, each, each) for step, each in enumerate(narrow)]
            return self._equal(measures, ranks)
        shift = int(ranks.world > 1 and self._launcher.orders.seam != "none")
        swapped, wide = self._launcher.both(shift, float64=True)
        measures = self._measures(narrow, swapped, wide)
        if (suspect := _first_fault(measures)) is None:
            return self._equal(measures, ranks)
        self._unexplained = suspect
        if told := self._references.told(reference):
            if not controls.is_same(told, reference, self._steps):
                return self._gradients(ranks, told)
            self._launcher.change(told=None)
        plain = self._launcher.ranks(float64=True, traced=suspect.step)
        measures = self._measures(narrow, plain, wide)
        if (fault := _first_fault(measures)) is None:
            return self._equal(measures, ranks)
        if compensated := self._compensated(measures, plain, wide):
            return compensated
        self._trust(fault, plain, wide)
        if noise := controls.misplaced_noise(self._launcher, wide):
            return self._without(noise)
        upto = {"float64": True, "traced": fault.step, "steps": fault.step + 1}
        traced = plain if fault.step == suspect.step else self._launcher.ranks(**upto)
        evidence = Evidence(
            traced, self._launcher.reference(**upto), fault.step, self._launcher.orders.turns, self._devices
        )
        # Labels that ignore the rank make the loss depend on which rank has which batch, so the control must fail.
        if not controls.is_same(swapped, plain, self._steps) and not forward.has_unshifted_labels(evidence):
            raise _unrecorded(evidence.ours)
        if weights := controls.annealed_weights(self._launcher, self._recording, evidence):
            self._launcher.change(pinned=weights)
            return self._gradients(*self._launcher.both())
        if not self._launcher.orders.rescaled and (divisors := forward.constant_divisors(evidence)):
            self._launcher.change(rescaled=divisors)
            return self._gradients(ranks, self._launcher.reference())
        found = wording.fault(blame.cause_of(evidence), fault.step, ranks.world, (fault.narrow, fault.wide))
        if found.slug == "per-rank-batchnorm" and not self._launcher.orders.fixed_norms:
            self._answer.findings.append(found)
            self._unexplained = None
            return self._behind_batch_norm()
        return [found]

    def _without(self, noise: list[events.Noise]) -> list[Finding]:
        """Equal draws suit any order of the samples, but would hide a fault that comes from a drawn mask."""
        self._launcher.change(flattened=frozenset(each.site for each in noise))
        found = self._gradients(*self._launcher.both())
        deciding = [each for each in noise if not each.is_normal]
        if deciding and not any(each.severity == "error" for each in found):
            where = line(deciding[0].place)
            raise NoVerdict(f"at {where} values are drawn for a batch that one process holds in another order")
        return found

    def _behind_batch_norm(self) -> list[Finding]:
        """Many accept per-rank statistics, and those would hide every other fault."""
        self._launcher.change(fixed_norms=True)
        found = self._gradients(*self._launcher.both())
        return [each for each in found if each.severity == "error" and each.slug != "per-rank-batchnorm"]

    def _differences(self, ranks: Run, reference: Run) -> list[Difference]:
        ours, theirs = ranks.steps[: self._steps], reference.steps[: self._steps]
        if min(len(ours), len(theirs)) < self._steps:
            raise NoVerdict("the script takes fewer steps when it is replayed")
        return [differences.worst(*pair) for pair in zip(ours, theirs, strict=True)]

    def _measures(self, narrow: list[Difference], ranks: Run, reference: Run) -> list[_Measure]:
        wide = self._differences(ranks, reference)
        return [_Measure(step, *pair) for step, pair in enumerate(zip(narrow, wide, strict=True))]

    def _equal(self, measures: list[_Measure], ranks: Run) -> list[Finding]:
        """No step shows a fault, which is a pass if the steps could have shown one."""
        records = [each[0] for each in ranks.steps]
        for step, of_ranks in enumerate(ranks.steps[: self._steps]):
            if cause := blame.local_clip(of_ranks):
                return [wording.fault(cause, step, ranks.world, None)]
        for each in measures:
            if not (each.wide.is_finite and math.isfinite(each.narrow.size)):
                raise NoVerdict(
                    f"the gradient from {line(records[each.step].backward_at)} is not finite at step {each.step}"
                )
        telling = [each for each in measures if not each.is_blank]
        for each in measures:
            if not any(records[other.step].number == records[each.step].number for other in telling):
                raise NoVerdict(
                    f"every gradient from {line(records[each.step].backward_at)} is zero, which proves nothing"
                )
        worst = max(
            telling,
            key=lambda each: (precision.nature(each.narrow.size, each.wide.size) != "rounding", each.narrow.size),
        )
        if worst.narrow.size > precision.MOST_ROUNDING:
            raise NoVerdict(f"the gradients agree in float64, but are {worst.narrow.size:.0%} apart as the script runs")
        party = "rank" if ranks.world > 1 else "replica"
        if not worst.narrow.size and not worst.wide.size:
            steps = phrases.count(len(measures), "step")
            self._answer.remarks.append(
                f"{self._devices} {party}s and one process gave the same gradients, bit for bit, for {steps}"
            )
            return []
        return [wording.rounding(worst.step, records[worst.step], self._devices, party, worst.narrow, worst.wide)]

    def _compensated(self, measures: list[_Measure], ranks: Run, reference: Run) -> list[Finding]:
        pairs = ((each, ranks.steps[each.step][0], reference.steps[each.step][0]) for each in measures if each.is_fault)
        if not all(settings.compensates(ours, theirs, each.wide.factor) for each, ours, theirs in pairs):
            return []
        return [wording.compensated(ranks.steps[0][0], self._devices)]

    def _trust(self, fault: _Measure, plain: Run, reference: Run) -> None:
        """Raises unless the difference must be the script's, and cannot be the reference's."""
        controls.refuse_loose_values(self._launcher, plain, reference)
        ours, theirs = plain.steps[fault.step], reference.steps[fault.step]
        orders = self._launcher.orders
        is_unproven = orders.seam == "rows" or orders.turns > 1
        if is_unproven and not pairing.same_inputs(ours, theirs):
            raise _unrecorded(ours)
        narrow = plain.feature("narrow") or reference.feature("narrow")
        if narrow and not precision.stays_put(fault.narrow.size, fault.wide.size):
            raise NoVerdict(
                f"the gradients are {fault.wide.size:.1e} apart, and {line(narrow.place)} does not run in float64"
            )

    def _settings(self) -> list[Finding]:
        ranks, reference = self._recording, self._reference
        if told := self._told_forecast():
            ranks, reference = self._launcher.ranks(forecast=True), told
        elif settings.may_differ(ranks, reference, self._steps):
            ranks, reference = self._launcher.both(forecast=True)
        found = settings.findings(ranks, reference, self._steps, self._devices)
        said = any(each.slug == "scaled-learning-rate" for each in self._answer.findings)
        return [each for each in found if not said or each.slug == "schedule-speed"]

    def _told_forecast(self) -> Run | None:
        sizes = stretch_of(self._reference)
        if not sizes or not settings.may_ignore_the_world(self._recording, self._steps):
            return None
        told = self._references.tried(self._steps, told=sizes, forecast=True)
        return told if told and settings.has_epochs_alike(self._recording, told) else None


def _first_fault(measures: list[_Measure]) -> _Measure | None:
    return next((each for each in measures if each.is_fault), None)


def _unrecorded(ranks: differences.Ranks) -> NoVerdict:
    where = line(ranks[0].backward_at)
    return NoVerdict(f"the loss at {where} depends on something of each rank's own that could not be recorded")
