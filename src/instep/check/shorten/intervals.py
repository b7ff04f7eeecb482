"""Brings forward what a script does every so many steps or epochs, whatever it calls its counter."""

from dataclasses import dataclass
from types import FrameType
from typing import Any

from instep.check import events
from instep.check.launch.plan import Limits
from instep.check.probes import journal, position
from instep.instrument import steps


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


class Intervals:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._counters: dict[tuple[Any, int, int], _Counter] = {}
        self._readings: dict[str, tuple[int, int]] = {}  # a test's last count, and the backward passes before it

    def is_due(self, frame: FrameType, count: int, interval: int, column: int, is_divisor: bool) -> bool:
        """Whether to take `count` for a multiple of `interval`."""
        site = f"{frame.f_code.co_filename}:{frame.f_lineno}:{column}"
        if resumable := self._limits.resumable:
            period = resumable.intervals.get(site, interval)
            return period < interval and count % period == 0
        self._measure(site, count, is_divisor)
        return self._is_due_once(frame, count, interval)

    def _is_due_once(self, frame: FrameType, count: int, interval: int) -> bool:
        due = self._limits.head - 1
        if not 0 <= count <= due + 1 or interval <= (self._limits.whole or 0):
            return False
        key = frame.f_code, frame.f_lasti, interval
        counter = self._counters.setdefault(key, _Counter(count, steps.finished, steps.finished))
        counter.advance(count, interval)
        if is_due := bool(count == due and steps.finished and counter.counts_iterations):
            text = f"code that runs every N steps was also run at step {count}"
            journal.once(events.Remark("shortened", text))
        return is_due

    def _measure(self, site: str, count: int, is_divisor: bool) -> None:
        """A resumed launch meets a test for the first time in mid-run, and must know by then what it counts."""
        follows_steps = abs(count - steps.finished) <= 1
        before, backwards = self._readings.get(site) or (
            (0, 0) if follows_steps else (count, position.process.backwards)
        )
        if count != before or site not in self._readings:
            self._readings[site] = count, position.process.backwards
        if count > before and position.process.backwards > backwards:
            journal.once(events.Interval(site, (position.process.backwards - backwards) / (count - before), is_divisor))
