"""Records the passes over a loader that `itertools.cycle` begins. It is written in C, and has no frame to show."""

import itertools
from typing import Any

from instep.check import events
from instep.check.probes import journal, operands
from instep.check.shorten import loaders
from instep.instrument import user_code
from instep.instrument.probe import Probe


class CyclingProbe(Probe):
    def install(self) -> None:
        self.keep(loaders.listen(began=self._began))

    @journal.shielded
    def _began(self, loader: Any, epochs: Any) -> None:
        frame = next(user_code.user_frames(), None)
        if frame and any(each is itertools.cycle for each in operands.read_by(user_code.place_of(frame).source, frame)):
            journal.write(events.Cycled(epochs.number, epochs.epoch))
