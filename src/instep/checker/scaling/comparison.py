"""The order of the experiments. A healthy script takes four launches; only a difference takes more."""

import math
from dataclasses import dataclass
from typing import Any

from instep.analysis.scaling import NoVerdict, blame, differences, forward, pairing, precision, settings, wording
from instep.analysis.scaling.differences import Difference
from instep.analysis.scaling.evidence import Evidence, line, stretch_of
from instep.checker.scaling.launches import Broke, Launcher
from instep.findings import Finding, Report, phrases
from instep.records import scaling
from instep.records.scaling_run import Run

_CONTROL = 1e-9  # the swapped ranks sum the same float64 numbers in another order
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
    """`run` adds findings to the report, and raises NoVerdict unless the question is answered."""

    def __init__(self, launcher: Launcher, devices: int, report: Report) -> None:
        self._launcher, self._devices, self._report = launcher, devices, report
        self._was_told = False

    def run(self) -> None:
        self._recording = self._launcher.record()
        self._launcher.change(steps=pairing.steps_together(self._recording))
        if not self._steps:
            raise NoVerdict("the script took no step when it was recorded")
        self._reference = self._first_reference()
        told = self._launcher.orders.told
        self._report.findings += self._gradients(self._recording, self._reference)
        self._launcher.change(told=told)  # the settings are judged from the first reference
        self._report.findings += self._settings()

    @property
    def _steps(self) -> int:
        return self._launcher.orders.steps

    def _first_reference(self) -> Run:
        launcher, recording = self._launcher, self._recording
        try:
            reference = launcher.reference()
            turns = pairing.turns_wanted(recording, reference)
        except Broke as failure:
            if (other := self._dealt() or self._told(failure.run)) is None:
                raise
            reference, turns = other, 1
        if turns > 1:
            launcher.change(turns=turns)
            reference = launcher.reference()
        launcher.change(steps=pairing.steps_alike(recording, reference, launcher.orders.turns, self._steps))
        if not self._steps:
            raise NoVerdict("one process does not build its first step from the same batches as the ranks")
        return reference

    def _dealt(self) -> Run | None:
        """A script that accumulates more on fewer ranks may count on the size of each batch."""
        world = self._recording.world
        return self._adopted(1, turns=world) if world > 1 else None

    def _told(self, reference: Run) -> Run | None:
        """The reference again, with the script told of the larger batch that it is given. This is tried once."""
        if self._was_told or not (sizes := stretch_of(reference)):
            return None
        self._was_told = True
        return self._adopted(self._steps, told=sizes)

    def _adopted(self, steps: int, **changes: Any) -> Run | None:
        """The changes stay if the reference bears them, and builds this many steps as the ranks did."""
        try:
            reference = self._launcher.reference(**changes)
        except NoVerdict:
            return None
        turns = changes.get("turns", self._launcher.orders.turns)
        if pairing.steps_alike(self._recording, reference, turns, steps) < steps:
            return None
        self._launcher.change(**changes)
        return reference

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
        if told := self._told(reference):
            if not self._is_same(told, reference):
                return self._gradients(ranks, told)
            self._launcher.change(told=None)
        plain = self._launcher.ranks(float64=True, traced=suspect.step)
        measures = self._measures(narrow, plain, wide)
        if (fault := _first_fault(measures)) is None:
            return self._equal(measures, ranks)
        if compensated := self._compensated(measures, plain, wide):
            return compensated
        self._trust(fault, plain, wide)
        if noise := self._misplaced_noise(wide):
            return self._without(noise)
        upto = {"float64": True, "traced": fault.step, "steps": fault.step + 1}
        traced = plain if fault.step == suspect.step else self._launcher.ranks(**upto)
        evidence = Evidence(
            traced, self._launcher.reference(**upto), fault.step, self._launcher.orders.turns, self._devices
        )
        # Labels that ignore the rank make the loss depend on which rank has which batch, so the control must fail.
        if not self._is_same(swapped, plain) and not forward.has_unshifted_labels(evidence):
            raise _unrecorded(evidence.ours)
        if not self._launcher.orders.pinned and (weights := self._annealed_weights(evidence)):
            self._launcher.change(pinned=weights)
            return self._gradients(*self._launcher.both())
        if not self._launcher.orders.rescaled and (divisors := forward.constant_divisors(evidence)):
            self._launcher.change(rescaled=divisors)
            return self._gradients(ranks, self._launcher.reference())
        found = wording.fault(blame.cause_of(evidence), fault.step, ranks.world, (fault.narrow, fault.wide))
        if found.slug == "per-rank-batchnorm" and not self._launcher.orders.fixed_norms:
            self._report.findings.append(found)
            return self._behind_batch_norm()
        return [found]

    def _misplaced_noise(self, reference: Run) -> list[scaling.Noise]:
        """Noise meets other samples than on the ranks if the script sorts its batch, or puts two views in a row.

        The reference's gradient then depends on the order in which the ranks are joined.
        """
        noise = reference.of(scaling.Noise)
        if not noise or self._launcher.orders.flattened or self._recording.world == 1:
            return []
        return [] if self._is_same(self._launcher.reference(float64=True, shift=1), reference) else noise

    def _without(self, noise: list[scaling.Noise]) -> list[Finding]:
        """Equal draws suit any order of the samples, but would hide a fault that comes from a drawn mask."""
        self._launcher.change(flattened=frozenset(each.site for each in noise))
        found = self._gradients(*self._launcher.both())
        deciding = [each for each in noise if not each.is_normal]
        if deciding and not any(each.severity == "error" for each in found):
            where = line(deciding[0].place)
            raise NoVerdict(f"at {where} values are drawn for a batch that one process holds in another order")
        return found

    def _annealed_weights(self, evidence: Evidence) -> dict[str, float]:
        """A weight that follows the samples seen so far is too slow in a reference that is not told of its larger batch."""
        if not (weights := forward.differing_weights(evidence)):
            return {}
        sizes = [ranks[0].sizes for ranks in self._recording.steps[: self._steps]]
        alike = [step for step, each in enumerate(sizes) if step != evidence.step and each == sizes[evidence.step]]
        if not alike:
            return {}
        other = self._launcher.ranks(traced=alike[-1]).of(scaling.Op, 0)
        moved = (op for op in other if op.site in weights and op.numbers and op.numbers != [weights[op.site]])
        return {op.site: max(op.numbers[0], weights[op.site], key=abs) for op in moved}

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
        for step, each in enumerate(ranks.steps[: self._steps]):
            if cause := blame.local_clip(each):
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
            self._report.remarks.append(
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
        loose = reference.of(scaling.Loose)
        if unjoined := [each for each in loose if not each.site]:
            raise NoVerdict(f"at {line(unjoined[0].place)} {unjoined[0].what}")
        if loose and (telling := self._telling(loose, plain)):
            raise NoVerdict(f"at {line(telling.place)} {telling.what}")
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

    def _telling(self, loose: list[scaling.Loose], plain: Run) -> scaling.Loose | None:
        """The first value that could not be joined and that changes the gradients when it is drawn anew."""

        def matter(some: list[scaling.Loose]) -> bool:
            try:
                return not self._is_same(
                    self._launcher.ranks(float64=True, redrawn=frozenset(each.site for each in some)), plain
                )
            except Broke:
                return True

        if not matter(loose):
            return None
        while len(loose) > 1:
            half = len(loose) // 2
            loose = loose[:half] if matter(loose[:half]) else loose[half:]
        return loose[0]

    def _is_same(self, one: Run, other: Run) -> bool:
        pairs = zip(one.steps[: self._steps], other.steps, strict=False)
        found = [differences.between(ours, theirs, "unclipped") for ours, theirs in pairs]
        return len(found) == self._steps and all(each.size <= _CONTROL or not each.is_finite for each in found)

    def _settings(self) -> list[Finding]:
        ranks, reference = self._recording, self._reference
        if settings.may_differ(ranks, reference, self._steps):
            ranks, reference = self._launcher.both(forecast=True)
        found = settings.findings(ranks, reference, self._steps, self._devices)
        said = any(each.slug == "scaled-learning-rate" for each in self._report.findings)
        return [each for each in found if not said or each.slug == "schedule-speed"]


def _first_fault(measures: list[_Measure]) -> _Measure | None:
    return next((each for each in measures if each.is_fault), None)


def _unrecorded(ranks: differences.Ranks) -> NoVerdict:
    where = line(ranks[0].backward_at)
    return NoVerdict(f"the loss at {where} depends on something of each rank's own that could not be recorded")
