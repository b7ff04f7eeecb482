"""Ends the user's long loops early, so that the script reaches its evaluation.

Each choice rests on numbers of iterations, and not on how much they did, which may differ between ranks.
"""

from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from instep.check import events
from instep.check.launch.plan import Limits
from instep.check.probes import journal, nondeterminism, position, timeline
from instep.check.shorten import loaders
from instep.instrument import steps
from instep.instrument.probe import Probe
from instep.report.places import Place

_SEQUENCES = (range, list, tuple, np.ndarray, torch.Tensor)
_STEPS_OF_AN_EPOCH = 6  # an iteration with more is an epoch; fewer may be one batch's, with several optimizers


class _Totals(NamedTuple):
    steps: int
    passes: int
    batches: int
    backwards: int
    evaluations: int


class RangePosition(NamedTuple):
    """Where a loop over a range is."""

    place: Place | None
    value: int
    remaining: int  # iterations after this one


class Loops(Probe):
    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self._forwards = timeline.ForwardCounter()
        self.running: dict[object, RangePosition] = {}  # the outermost first; kept only where the limits are resumable
        self._limits = limits
        self._fewest = (limits.whole or 0) if limits.resumable else limits.epochs  # a longer loop may be shortened
        self._passes = self._batches = 0
        self._whiles: dict[tuple[int, int], tuple[_Totals, int]] = {}

    def install(self) -> None:
        self.keep_installed(self._forwards)
        self.keep(loaders.listen(began=self._pass, delivered=self._batch))

    def shortened(self, values: Any) -> Any:
        """What a `for` statement runs over: its first iterations, and then its last."""
        iterations: Any = getattr(values, "iterable", None) if type(values).__module__.startswith("tqdm") else values
        if type(iterations) not in _SEQUENCES or getattr(iterations, "ndim", 1) == 0 or not self.may_shorten():
            return values
        if self._limits.resumable and type(iterations) is range:
            return self._followed(self._iterations(iter(values), iterations), iterations, position.place())
        return values if len(iterations) <= self._fewest else self._iterations(iter(values), iterations)

    def goes_on(self, frame: FrameType, condition: Any) -> Any:
        """The condition of a `while` statement that counts up to a limit."""
        if not steps.finished or self._limits.resumable or not self.may_shorten():
            return condition
        start, done = self._whiles.pop(key := (id(frame), frame.f_lineno), (self._totals(), 0))
        if condition is True and done and (progress := self._since(start)).steps and self._is_enough(progress, done):
            _remark("long loops were shortened to their first iterations and their last")
            return False
        if condition is True:
            self._whiles[key] = start, done + 1
        return condition

    def may_shorten(self) -> bool:
        return self._limits.whole is not None and not position.thread.depth and not position.is_loading()

    def _pass(self, *_: Any) -> None:
        self._passes += 1

    def _batch(self, *_: Any) -> None:
        self._batches += 1

    def _totals(self) -> _Totals:
        return _Totals(
            steps.finished, self._passes, self._batches, position.process.backwards, self._forwards.evaluations
        )

    def _since(self, start: _Totals) -> _Totals:
        return _Totals(*(now - then for now, then in zip(self._totals(), start, strict=True)))

    def _followed(self, iterations: Iterator[int], values: range, place: Place | None) -> Iterator[int]:
        try:
            for value in iterations:
                self.running[iterations] = RangePosition(place, value, (values[-1] - value) // values.step)
                yield value
        finally:
            self.running.pop(iterations, None)

    def _iterations(self, iterations: Iterator[Any], values: Sequence[Any]) -> Iterator[Any]:
        start = self._totals()
        for done, value in enumerate(iterations, 1):
            yield value
            progress = self._since(start)
            if not (progress.steps or progress.backwards or progress.evaluations) and done >= 2:
                yield from iterations
                return
            if done < len(values) - 1 and self._is_enough(progress, done, len(values)):
                _remark("long loops were shortened to their first iterations and their last")
                place = position.place()
                journal.write(events.Skipped((len(values) - done - 1) * progress.backwards // done, place, len(values)))
                if place and (position.rank(), place.site) in nondeterminism.sources.variation.longer:
                    yield values[-2]
                yield values[-1]
                return

    def _is_enough(self, progress: _Totals, done: int, length: int | None = None) -> bool:
        """Whether one more iteration will do."""
        limits, whole = self._limits, self._limits.whole or 0
        if limits.resumable and not limits.resumable.cuts_epochs and (progress.steps or progress.backwards):
            return False
        if progress.steps and (
            progress.passes >= max(done, 2 if progress.batches <= done else 1) or _has_many_steps(progress, done)
        ):
            return done >= limits.epochs - 1
        # A loop of backward passes with no step accumulates one gradient, and is left whole.
        if (length is not None and length <= whole) or (progress.backwards and not progress.steps):
            return False
        # Steps that take their batches from a loader go on until it has begun again.
        return done >= (whole + 1 if progress.steps and progress.batches >= done else limits.head)


def _has_many_steps(progress: _Totals, done: int) -> bool:
    return progress.steps > max(done, 1) * _STEPS_OF_AN_EPOCH


def _remark(text: str) -> None:
    journal.once(events.Remark("shortened", text))
