"""Finds a way for one process to take the same steps as the ranks."""

from typing import Any

from instep.check.scaling import events
from instep.check.scaling.analysis import NoVerdict, pairing
from instep.check.scaling.analysis.size_reads import BatchSizeReads
from instep.check.scaling.analysis.traced_step import batch_growth_of
from instep.check.scaling.launch_events import ScalingRecords
from instep.check.scaling.launches import ReplayFailed, ReplayLauncher


class References:
    """What it settles on stays in the launcher's config."""

    def __init__(self, launcher: ReplayLauncher, recording: ScalingRecords) -> None:
        self._launcher, self._recording = launcher, recording
        self._has_tried_override = False

    def first(self) -> ScalingRecords:
        launcher, recording = self._launcher, self._recording
        try:
            reference = launcher.reference()
            if launcher.config.batch_source == "none" and reference.steps:  # Exact's steps hold the same samples
                launcher.change(steps=min(launcher.config.steps, len(reference.steps)))
                return reference
            micro_batches = pairing.micro_batches_wanted(recording, reference)
        except ReplayFailed as failure:
            if (other := self._accumulating() or self.with_joined_batch_size(failure.run)) is None:
                raise
            reference, micro_batches = other, 1
        if micro_batches > 1:
            launcher.change(micro_batches=micro_batches)
            reference = launcher.reference()
        launcher.change(
            steps=pairing.steps_alike(recording, reference, launcher.config.micro_batches, launcher.config.steps)
        )
        if not launcher.config.steps:
            raise NoVerdict("one process does not build its first step from the same batches as the ranks")
        return reference

    def with_joined_batch_size(self, reference: ScalingRecords) -> ScalingRecords | None:
        """The reference again, with the script reading the size of the batch that it is given. This is tried once."""
        if self._has_tried_override or not (override := self.batch_size_override(reference)):
            return None
        self._has_tried_override = True
        return self._adopted(self._launcher.config.steps, batch_size_override=override)

    def batch_size_override(self, reference: ScalingRecords) -> events.Override | None:
        sizes = batch_growth_of(reference)
        return self.batch_size_reads(reference).override(sizes) if sizes else None

    def batch_size_reads(self, reference: ScalingRecords) -> BatchSizeReads:
        return BatchSizeReads(self._launcher.data_flow, reference.of(events.BatchSizes))

    def _accumulating(self) -> ScalingRecords | None:
        """A script that accumulates more on fewer ranks may count on the size of each batch."""
        world = self._recording.world
        return self._adopted(1, micro_batches=world) if world > 1 else None

    def _adopted(self, steps: int, **changes: Any) -> ScalingRecords | None:
        if reference := self.tried(steps, **changes):
            self._launcher.change(**changes)
        return reference

    def tried(self, steps: int, **changes: Any) -> ScalingRecords | None:
        """The reference, if it runs with the changes and builds this many steps as the ranks did."""
        try:
            reference = self._launcher.reference(**changes)
        except NoVerdict:
            return None
        micro_batches = changes.get("micro_batches", self._launcher.config.micro_batches)
        return reference if pairing.steps_alike(self._recording, reference, micro_batches, steps) == steps else None
