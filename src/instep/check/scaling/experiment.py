"""One comparison of the ranks' gradients with the reference's. Each further launch is made when it is first needed."""

from dataclasses import dataclass
from functools import cached_property

from instep.check.scaling.analysis import measures, size_reads
from instep.check.scaling.analysis.differences import GradientDifference
from instep.check.scaling.analysis.measures import Measure
from instep.check.scaling.analysis.traced_step import TracedStep, batch_growth_of
from instep.check.scaling.launch_events import ScalingRecords
from instep.check.scaling.launches import ReplayLauncher
from instep.check.scaling.references import References


@dataclass
class Experiment:
    launcher: ReplayLauncher
    references: References
    recording: ScalingRecords
    devices: int
    ranks: ScalingRecords  # these two ran in the script's own precision
    reference: ScalingRecords

    @property
    def steps(self) -> int:
        return self.launcher.config.steps

    @property
    def shift(self) -> int:
        """By how many ranks the recorded batches are rotated. Zero where there is nothing to swap."""
        return int(self.ranks.world > 1 and self.launcher.config.batch_source != "none")

    @property
    def swapped64(self) -> ScalingRecords:
        return self._in_float64[0]

    @property
    def reference64(self) -> ScalingRecords:
        return self._in_float64[1]

    @cached_property
    def swapped_measures(self) -> list[Measure]:
        """A healthy script needs no others, so one launch both runs in float64 and swaps the batches."""
        if not any(each.size for each in self._native):
            return measures.paired(self._native, self._native)
        return measures.paired(self._native, measures.of_steps(self.swapped64, self.reference64, self.steps))

    @cached_property
    def ranks64(self) -> ScalingRecords:
        """Each with its own recording."""
        return self.launcher.ranks(float64=True, traced=_faulty(self.swapped_measures).step)

    @cached_property
    def plain_measures(self) -> list[Measure]:
        return measures.paired(self._native, measures.of_steps(self.ranks64, self.reference64, self.steps))

    @property
    def fault(self) -> Measure:
        return _faulty(self.plain_measures)

    @cached_property
    def traced(self) -> TracedStep:
        step = self.fault.step
        ranks = self.ranks64 if step == _faulty(self.swapped_measures).step else self.traced_ranks()
        reference = self.launcher.reference(float64=True, traced=step, steps=step + 1)
        lines = self.references.batch_size_reads(reference).lines if batch_growth_of(reference) else frozenset()
        literals = size_reads.literal_divisors(self.launcher.data_flow) if batch_growth_of(reference) else frozenset()
        return TracedStep(ranks, reference, step, self.launcher.config.micro_batches, self.devices, lines, literals)

    def traced_ranks(self, shift: int = 0) -> ScalingRecords:
        return self.launcher.ranks(float64=True, traced=self.fault.step, steps=self.fault.step + 1, shift=shift)

    @cached_property
    def _native(self) -> list[GradientDifference]:
        return measures.of_steps(self.ranks, self.reference, self.steps)

    @cached_property
    def _in_float64(self) -> tuple[ScalingRecords, ScalingRecords]:
        return self.launcher.both(self.shift, float64=True)


def _faulty(found: list[Measure]) -> Measure:
    fault = measures.first_fault(found)
    assert fault, "this is asked only of an experiment that has shown a fault"
    return fault
