"""The order of the experiments. A healthy script takes four launches; only a difference takes more."""

from instep.check import answer as answers
from instep.check.scaling import accumulation, events, remedies
from instep.check.scaling.analysis import NoVerdict, blame, measures, pairing, settings, wording
from instep.check.scaling.analysis.measures import Measure
from instep.check.scaling.analysis.traced_step import batch_growth_of
from instep.check.scaling.experiment import Experiment
from instep.check.scaling.launch_events import ScalingRecords
from instep.check.scaling.launches import ReplayLauncher
from instep.check.scaling.references import References
from instep.report import Finding, phrases


class ScalingComparison:
    """`run` adds findings to the answer, and raises NoVerdict unless the question is answered."""

    def __init__(self, launcher: ReplayLauncher, devices: int, answer: answers.Answer) -> None:
        self._launcher, self._devices, self._answer = launcher, devices, answer
        self._unexplained: Measure | None = None

    def run(self) -> None:
        self._recording = self._launcher.record()
        self._launcher.change(steps=pairing.steps_together(self._recording))
        if not self._steps:
            raise NoVerdict("the script took no step when it was recorded")
        self._references = References(self._launcher, self._recording)
        self._reference = self._references.first()
        override = self._launcher.config.batch_size_override
        try:
            self._answer.findings += self._gradients()
        except NoVerdict as reason:
            if not (seen := self._unexplained):
                raise
            size = f"{phrases.percent(seen.float64.size)} from the single-process one in float64 at step {seen.step}"
            raise NoVerdict(f"the gradient differs by {size}, but the comparison may be the cause: {reason}") from None
        self._launcher.change(batch_size_override=override)  # the settings are judged from the first reference
        self._answer.findings += self._settings()
        self._answer.examined = answers.evidence(**{self._unit: self._devices}, step=self._steps)

    @property
    def _steps(self) -> int:
        return self._launcher.config.steps

    @property
    def _unit(self) -> str:
        return "rank" if self._recording.world > 1 else "replica"

    def _gradients(self) -> list[Finding]:
        result: remedies.Explanation = remedies.Rerun(self._recording, self._reference)
        no_pass = ""
        while isinstance(result, remedies.Rerun):
            no_pass = no_pass or result.no_pass
            experiment = Experiment(
                self._launcher, self._references, self._recording, self._devices, result.ranks, result.reference
            )
            if suspect := measures.first_fault(experiment.swapped_measures):
                self._unexplained = suspect
                result = remedies.explain(experiment)
            else:
                result = remedies.Agreement(experiment.swapped_measures)
            if isinstance(result, list) and _is_batch_norm(result[0]) and not self._launcher.config.fixed_norms:
                result = self._behind_batch_norm(result[0])
        found = self._agreed(result.measures, experiment.ranks) if isinstance(result, remedies.Agreement) else result
        errors = [each for each in found if each.severity == "error"]
        if no_pass and not errors:
            raise NoVerdict(no_pass)
        return errors if self._launcher.config.fixed_norms else found

    def _behind_batch_norm(self, warning: Finding) -> remedies.Rerun:
        """Many accept per-rank statistics, and those would hide every other fault."""
        self._answer.findings.append(warning)
        self._unexplained = None
        self._launcher.change(fixed_norms=True)
        return remedies.Rerun(*self._launcher.both())

    def _agreed(self, found: list[Measure], ranks: ScalingRecords) -> list[Finding]:
        for step, of_ranks in enumerate(ranks.steps[: self._steps]):
            if cause := blame.local_clip(of_ranks):
                return [wording.fault(cause, step, ranks.world, None)]
        if unequal := accumulation.findings(self._launcher, ranks, self._reference):
            return unequal
        try:
            worst = measures.largest(found, ranks)
        except measures.ZeroGradients as zero:
            traced = self._launcher.ranks(traced=zero.step, steps=zero.step + 1)
            if not (cause := blame.single_class(traced, self._reference, self._devices)):
                raise
            return [wording.zero_gradients(cause, zero.step, ranks.world)]
        if worst.native.size or worst.float64.size:
            record = ranks.steps[worst.step][0]
            return [wording.rounding(worst.step, record, self._devices, self._unit, worst.native, worst.float64)]
        steps = phrases.count(len(found), "step")
        self._answer.remarks.append(
            f"{self._devices} {self._unit}s and one process gave the same gradients, bit for bit, for {steps}"
        )
        return []

    def _settings(self) -> list[Finding]:
        ranks, reference = self._recording, self._reference
        counts_batches = self._counts_batches()
        if counts_batches and (overridden := self._forecast_with_joined_batch_size()):
            ranks, reference, counts_batches = self._launcher.ranks(forecast=True), overridden, False
        elif settings.may_differ(ranks, reference, self._steps):
            ranks, reference = self._launcher.both(forecast=True)
        ended = (each for run in (ranks, reference) for each in run.of(events.ScheduleForecast, 0) if each.error)
        self._answer.remarks += dict.fromkeys(map(wording.short_forecast, ended))
        if settings.is_scheduled(ranks, self._steps) and not any(each[0].ticks for each in ranks.steps):
            self._answer.remarks.append(wording.schedule_by_hand(self._steps))
        found = settings.findings(ranks, reference, self._steps, self._devices, counts_batches)
        is_known = any(each.slug == "scaled-learning-rate" for each in self._answer.findings)
        return [each for each in found if not is_known or each.slug == "schedule-speed"]

    def _counts_batches(self) -> bool:
        """Whether a schedule's length may be the dataset's size over a rank's batch size, which no loader shows."""
        sizes = batch_growth_of(self._reference)
        if not sizes or not settings.is_scheduled(self._recording, self._steps):
            return False
        return self._references.batch_size_reads(self._reference).divides_a_length(sizes.own)

    def _forecast_with_joined_batch_size(self) -> ScalingRecords | None:
        override = self._references.batch_size_override(self._reference)
        reference = override and self._references.tried(self._steps, batch_size_override=override, forecast=True)
        return reference if reference and settings.has_epochs_alike(self._recording, reference) else None


def _is_batch_norm(finding: Finding) -> bool:
    return finding.slug == "per-rank-batchnorm"
