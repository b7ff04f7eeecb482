"""The launches of a model-parallel comparison: a survey of each side, and then any number of trials of a layout."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from instep.check.scaling.analysis import NoVerdict
from instep.check.scaling.launch_events import ScalingRecords
from instep.check.scaling.launches import ReplayFailed, ReplayLauncher
from instep.check.scaling.layouts import events
from instep.check.scaling.layouts.analysis import batches, proof
from instep.check.scaling.layouts.analysis.batches import Batches
from instep.check.scaling.layouts.analysis.gradients import IterationGradients
from instep.check.scaling.layouts.analysis.layout import Layout
from instep.check.scaling.layouts.analysis.traces import Traces
from instep.check.scaling.references import References

_SURVEYED = 2  # iterations; the second shows which values are batches, and how many an iteration takes
_SAMPLE_BYTES = 16 << 20  # of the values of one process's trace
_FEWEST_SAMPLES, _MOST_SAMPLES = 16, 512  # of each tensor
SMALL_LOSS, LARGE_LOSS = 2.0**-16, 2.0**16  # powers of two change no digit, and these pass any limit for clipping


@dataclass
class Trial:
    """The ranks and one process in float64, with the same weights if the layout is right."""

    layout: Layout
    config: events.LayoutConfig
    ranks: ScalingRecords
    reference: ScalingRecords

    @cached_property
    def iterations(self) -> list[IterationGradients]:
        count = min(map(batches.iterations_of, (self.ranks, self.reference)))
        return [IterationGradients(self.layout, self.ranks, self.reference, number) for number in range(count)]

    @property
    def faulty(self) -> IterationGradients | None:
        return next((each for each in self.iterations if each.wrong), None)

    @cached_property
    def traces(self) -> Traces:
        return Traces(self.ranks, self.reference)

    @cached_property
    def divergence(self) -> proof.FirstDifference | None:
        return proof.divergence(self.traces)

    def step(self, iteration: int) -> events.IterationStep:
        """Of the last rank, which has the loss in a pipeline."""
        return next(
            each for each in self.ranks.of(events.IterationStep, self.ranks.world - 1) if each.iteration == iteration
        )


class Experiments:
    def __init__(self, launcher: ReplayLauncher, iterations: int) -> None:
        self.launcher, self._iterations = launcher, iterations
        self._has_loader = launcher.config.batch_source == "loader"
        self._lineages: tuple[str, ...] = ()

    def survey_ranks(self, optimizers: int) -> None:
        """`optimizers` is the most that a rank steps."""
        self.launcher.change(layout=events.LayoutConfig(iterations=_SURVEYED), steps=_SURVEYED * optimizers)
        self.ranks = self.launcher.record()
        self.batches = self.batches_of(self.ranks)
        self.leaders = self.batches.leaders  # the ranks whose batches one process joins
        self.launcher.change(source="", lineages=())

    def survey_reference(self) -> Layout:
        self.reference = self.launcher.reference(role="record")
        held = self.ranks.by_rank(events.HeldParameter), self.reference.of(events.HeldParameter)
        if not (all(held[0]) and held[1]):
            raise NoVerdict("the script did not step a module's parameters on every rank and on one process")
        if any(each.steps_other_tensors for run in (self.ranks, self.reference) for each in run.of(events.LayoutSetup)):
            raise NoVerdict(
                "the optimizer steps tensors that no module holds, so the sharding layout could not be inferred"
            )
        return Layout(*held, self.batches.streams, str(self.reference.processes[0].path.parent))

    def batches_of(self, run: ScalingRecords) -> Batches:
        return Batches.of(run, self._has_loader)

    def first_config(self, layout: Layout) -> events.LayoutConfig:
        values = max(len(each) for run in (self.ranks, self.reference) for each in run.by_rank(events.TracedValue))
        return events.LayoutConfig(
            role="compare",
            iterations=self._iterations,
            weights=layout.directory,
            samples=min(max(_SAMPLE_BYTES // 8 // (values or 1), _FEWEST_SAMPLES), _MOST_SAMPLES),
            loss_scales=(SMALL_LOSS, *[1.0] * (self._iterations - 2), LARGE_LOSS),
            batch_site=self.batches.site,
        )

    def run(self, layout: Layout, config: events.LayoutConfig) -> Trial:
        config = replace(config, given=layout.pieces, pieces=layout.pieces)
        steps = config.iterations * batches.steps_per_iteration(self.ranks)
        override = self.launcher.config.batch_size_override
        self.launcher.change(layout=config, steps=steps, float64=True, source="", lineages=(), batch_size_override=None)
        ranks = self.launcher.record()
        self._lineages = self.launcher.config.lineages
        self.launcher.change(batch_size_override=override)
        return Trial(layout, config, ranks, self._reference(config, ranks))

    def rearranged(self, trial: Trial, layout: Layout, **changes: Any) -> Trial:
        """Only one process runs again. This must follow the trial's own launches."""
        config = replace(trial.config, **{"pieces": layout.pieces, **changes})
        return Trial(layout, config, trial.ranks, self._reference(config, trial.ranks))

    def sharing_batches(self, trial: Trial, groups: list[tuple[int, ...]]) -> Trial:
        """The ranks of each group all take the batches of its first."""
        takes = {rank: group[0] for group in groups for rank in group}
        steps = trial.config.iterations * batches.steps_per_iteration(self.ranks)
        config = replace(trial.config, given=trial.layout.pieces)
        ranks = self.launcher.ranks(
            layout=config, lineages=self._lineages, takes=tuple(takes[rank] for rank in sorted(takes)), steps=steps
        )
        usual, self.leaders = self.leaders, [group[0] for group in groups]
        try:
            return Trial(trial.layout, config, ranks, self._reference(config, ranks))
        finally:
            self.leaders = usual

    def reads_joined_size(self, ranks: ScalingRecords, reference: ScalingRecords) -> bool:
        """From now on have one process read the size of the batch that it is given, if that is news."""
        if self.launcher.config.batch_size_override:
            return False
        self.launcher.change(batch_size_override=References(self.launcher, ranks).batch_size_override(reference))
        return self.launcher.config.batch_size_override is not None

    def _reference(self, config: events.LayoutConfig, ranks: ScalingRecords) -> ScalingRecords:
        micro_batches, consecutive = self._joining()
        try:
            return self.launcher.reference(
                layout=replace(config, consecutive=consecutive),
                lineages=tuple(self._lineages[rank] for rank in self.leaders),
                micro_batches=micro_batches,
                steps=config.iterations * batches.steps_per_iteration(self.reference),
            )
        except ReplayFailed as failure:
            if not self.reads_joined_size(ranks, failure.run):
                raise
        return self._reference(config, ranks)

    def _joining(self) -> tuple[int, int]:
        """Over how many batches one process spreads one batch of each rank, and how many of a rank's it joins."""
        own = self.batches_of(self.reference)
        ours, theirs = self.batches.per_iteration, own.per_iteration
        if own.sample_shapes and self.batches.sample_shapes not in (0, own.sample_shapes):
            return 1, 0  # the dataset gives each rank a slice of each sample
        if ours and theirs > ours and not theirs % ours and not len(self.leaders) % (theirs // ours):
            return theirs // ours, 1
        return 1, ours // theirs if ours and theirs and not ours % theirs else int(ours == theirs)
