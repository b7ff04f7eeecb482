"""Finds a way for one process to take the same steps as the ranks."""

from typing import Any

from instep.check.scaling.analysis import NoVerdict, pairing
from instep.check.scaling.analysis.evidence import stretch_of
from instep.check.scaling.launch_events import Run
from instep.check.scaling.launches import Broke, Launcher


class References:
    """What it settles on stays in the launcher's orders."""

    def __init__(self, launcher: Launcher, recording: Run) -> None:
        self._launcher, self._recording = launcher, recording
        self._was_told = False

    def first(self) -> Run:
        launcher, recording = self._launcher, self._recording
        try:
            reference = launcher.reference()
            turns = pairing.turns_wanted(recording, reference)
        except Broke as failure:
            if (other := self._dealt() or self.told(failure.run)) is None:
                raise
            reference, turns = other, 1
        if turns > 1:
            launcher.change(turns=turns)
            reference = launcher.reference()
        launcher.change(steps=pairing.steps_alike(recording, reference, launcher.orders.turns, launcher.orders.steps))
        if not launcher.orders.steps:
            raise NoVerdict("one process does not build its first step from the same batches as the ranks")
        return reference

    def told(self, reference: Run) -> Run | None:
        """The reference again, with the script told of the larger batch that it is given. This is tried once."""
        if self._was_told or not (sizes := stretch_of(reference)):
            return None
        self._was_told = True
        return self._adopted(self._launcher.orders.steps, told=sizes)

    def _dealt(self) -> Run | None:
        """A script that accumulates more on fewer ranks may count on the size of each batch."""
        world = self._recording.world
        return self._adopted(1, turns=world) if world > 1 else None

    def _adopted(self, steps: int, **changes: Any) -> Run | None:
        if reference := self.tried(steps, **changes):
            self._launcher.change(**changes)
        return reference

    def tried(self, steps: int, **changes: Any) -> Run | None:
        """The reference, if it bears the changes and builds this many steps as the ranks did."""
        try:
            reference = self._launcher.reference(**changes)
        except NoVerdict:
            return None
        turns = changes.get("turns", self._launcher.orders.turns)
        return reference if pairing.steps_alike(self._recording, reference, turns, steps) == steps else None
