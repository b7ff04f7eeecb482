"""Ends the user's long loops early and brings rare events forward, so that the script reaches its evaluation.

Each choice rests on numbers of turns, and not on how much they did, which may differ between ranks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from instep.check import events
from instep.check.launch.plan import Limits
from instep.check.probes import journal, position, timeline
from instep.check.shorten import loaders
from instep.check.unrepeatable.probes import nondeterminism
from instep.instrument import steps

_SEQUENCES = (range, list, tuple, np.ndarray, torch.Tensor)
_STEPS_OF_AN_EPOCH = 6  # a turn with more is an epoch; fewer may be one batch's, with several optimizers


class _Work(NamedTuple):
    steps: int
    passes: int
    batches: int
    backwards: int
    evaluations: int


@dataclass
class _Counter:
    """What has been seen of the `count` in one `count % interval == 0`."""

    value: int
    steps: int  # that had finished when it was last read
    reached_at: int  # the steps that had finished when it took this value
    previous: int | None = None  # the value before this one
    was_nonzero: bool = False  # a remainder, before this value's
    steps_regardless: bool = False  # the optimizer has stepped while the remainder was not zero

    def advance(self, value: int, interval: int) -> None:
        if value != self.value:
            is_nonzero = self.value % interval != 0
            self.was_nonzero |= is_nonzero
            self.steps_regardless |= is_nonzero and value > self.value and steps.finished > self.steps
            self.previous, self.value, self.reached_at = self.value, value, steps.finished
        self.steps = steps.finished

    @property
    def counts_iterations(self) -> bool:
        """And does not decide when the optimizer steps, as the counter of gradient accumulation does."""
        follows_steps = abs(self.value - self.reached_at) <= 1
        if not self.was_nonzero:
            return follows_steps
        return self.steps_regardless and (follows_steps or self.previous == self.value - 1)


class Loops:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._passes = self._batches = 0
        self._whiles: dict[tuple[int, int], tuple[_Work, int]] = {}
        self._counters: dict[tuple[Any, int, int], _Counter] = {}
        loaders.listen(began=self._pass, delivered=self._batch)

    def shortened(self, values: Any) -> Any:
        """What a `for` statement runs over: its first turns, and then its last."""
        turns: Any = getattr(values, "iterable", None) if type(values).__module__.startswith("tqdm") else values
        if type(turns) not in _SEQUENCES or getattr(turns, "ndim", 1) == 0 or not self._may_shorten():
            return values
        return values if len(turns) <= self._limits.epochs else self._turns(iter(values), turns)

    def goes_on(self, frame: FrameType, condition: Any) -> Any:
        """The condition of a `while` statement that counts up to a limit."""
        if not steps.finished or not self._may_shorten():
            return condition
        start, done = self._whiles.pop(key := (id(frame), frame.f_lineno), (self._work(), 0))
        if condition is True and done and (work := self._since(start)).steps and self._is_enough(work, done):
            _remark("long loops were shortened to their first turns and their last")
            return False
        if condition is True:
            self._whiles[key] = start, done + 1
        return condition

    def remainder(self, frame: FrameType, count: Any, interval: Any) -> Any:
        """`count % interval`, where the script compares that with zero. A rare event also happens once early."""
        due, whole = self._limits.head - 1, self._limits.whole or 0
        is_early = type(count) is int and type(interval) is int and 0 <= count <= due + 1 and interval > whole
        if is_early and self._may_shorten():
            key = frame.f_code, frame.f_lasti, interval
            counter = self._counters.setdefault(key, _Counter(count, steps.finished, steps.finished))
            counter.advance(count, interval)
            if count == due and steps.finished and counter.counts_iterations:
                _remark(f"what the script does every so many steps was also done at step {count}")
                return 0
        return count % interval

    def _may_shorten(self) -> bool:
        return self._limits.whole is not None and not position.thread.depth and not position.is_loading()

    def _pass(self, *_: Any) -> None:
        self._passes += 1

    def _batch(self, *_: Any) -> None:
        self._batches += 1

    def _work(self) -> _Work:
        return _Work(steps.finished, self._passes, self._batches, position.backwards, timeline.evaluations)

    def _since(self, start: _Work) -> _Work:
        return _Work(*(now - then for now, then in zip(self._work(), start, strict=True)))

    def _turns(self, turns: Iterator[Any], values: Sequence[Any]) -> Iterator[Any]:
        start = self._work()
        for done, value in enumerate(turns, 1):
            yield value
            work = self._since(start)
            if not (work.steps or work.backwards or work.evaluations) and done >= 2:
                yield from turns
                return
            if done < len(values) - 1 and self._is_enough(work, done, len(values)):
                _remark("long loops were shortened to their first turns and their last")
                place = position.place()
                journal.write(events.Skipped((len(values) - done - 1) * work.backwards // done, place, len(values)))
                if place and (position.rank(), place.site) in nondeterminism.variation.longer:
                    yield values[-2]
                yield values[-1]
                return

    def _is_enough(self, work: _Work, done: int, length: int | None = None) -> bool:
        """Whether one more turn will do."""
        limits, whole = self._limits, self._limits.whole or 0
        if work.steps and (work.passes >= max(done, 2 if work.batches <= done else 1) or _has_many_steps(work, done)):
            return done >= limits.epochs - 1
        # A loop of backward passes with no step accumulates one gradient, and is left whole.
        if (length is not None and length <= whole) or (work.backwards and not work.steps):
            return False
        # Steps that take their batches from a loader go on until it has begun again.
        return done >= (whole + 1 if work.steps and work.batches >= done else limits.head)


def _has_many_steps(work: _Work, done: int) -> bool:
    return work.steps > max(done, 1) * _STEPS_OF_AN_EPOCH


def _remark(text: str) -> None:
    journal.once(events.Remark("shortened", text))
