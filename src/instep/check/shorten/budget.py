"""Ends a rank when it has done enough, and asks for tighter limits when the job is too heavy for these."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from instep.check import events
from instep.check.fake_cuda import interception
from instep.check.launch.plan import Limits
from instep.check.probes import contents, journal, position, timeline
from instep.check.probes.work import WorkCounter
from instep.check.shorten import loaders, trainers
from instep.instrument import steps
from instep.instrument.probe import Probe
from instep.report import phrases

_BACKWARDS_A_STEP = 64  # more than this many without a step, and the script is taken to update its weights by hand
_BACKWARDS_A_LATER_STEP = 256  # a script that has stepped once does use an optimizer
_FEWEST_STEPS_OF_HEAVY_JOB = 2  # the second is the first to run on updated weights
_STEPS_OF_GRACE = 2  # a batch may step several optimizers
_FEWEST_STEPS = 16  # before the number of epochs ends a run; a batch may be a whole epoch


class Budget(Probe):
    def __init__(self, limits: Limits, end: Callable[[events.Event], NoReturn]) -> None:
        super().__init__()
        self._limits, self._end = limits, end
        self._began: float | None = None
        self._sites: dict[int, object] = {}
        self._delivered: events.BatchKey | None = None
        self._dispatched: set[int] = set()
        self._trained: set[tuple[int, int]] = set()
        self._epochs: Counter[object] = Counter()
        self._backwards = self._forwards = 0
        self._work = WorkCounter()
        self._asked_at: int | None = None

    def install(self) -> None:
        """Call this last, so that the other listeners have heard of a step before it ends the rank."""
        self.keep(
            position.listen(forward=self._forward, after_backward=self._backward),
            steps.listen(after=self._step),
            loaders.listen(began=self._pass, delivered=self._batch),
        )
        if self._limits.work is not None:
            self.keep(interception.observe(self._work.count))

    def _pass(self, loader: Any, epochs: Any) -> None:
        self._sites[epochs.number] = epochs.made_at
        if trainers.is_dispatching():  # only rank 0 could count its epochs, and would then stop alone
            self._dispatched.add(epochs.number)

    def _batch(self, key: events.BatchKey, batch: Any) -> None:
        self._delivered = None if key.loader in self._dispatched else key

    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not timeline.is_model(module):
            return
        if self._began is None:
            self._began = _training_time()
            self._limit_size(module, (args, kwargs))
        self._forwards += 1
        self._limit_work()

    def _limit_size(self, model: nn.Module, inputs: Any) -> None:
        limits = self._limits
        parameters = sum(each.numel() for each in model.parameters() if not nn.parameter.is_lazy(each))
        elements = sum(each.numel() for each in contents.tensors(inputs))
        if parameters > (limits.parameters or parameters) or elements > (limits.elements or elements):
            self._end(events.Retry("heavy", parameters))

    def _backward(self) -> None:
        self._backwards += 1
        if self._limits.work is not None:
            journal.write(events.Work(self._work.total, self._forwards))
        if self._backwards > (_BACKWARDS_A_STEP if not steps.finished else _BACKWARDS_A_LATER_STEP):
            self._end(events.Stopped("steps"))

    def _step(self, optimizer: Any) -> None:
        self._backwards, done = 0, steps.finished + 1
        if done >= self._limits.steps:
            self._finish(events.Stopped("steps"), done)
        if (key := self._delivered) and (key.loader, key.epoch) not in self._trained:
            self._trained.add((key.loader, key.epoch))
            self._epochs[self._sites[key.loader]] += 1
            if self._epochs[self._sites[key.loader]] > self._limits.epochs and done >= _FEWEST_STEPS:
                self._finish(events.Stopped("epochs"), done)
        self._limit_work(done)

    def _finish(self, reason: events.Stopped, done: int) -> None:
        if self._asked_at is None:
            journal.once(events.Remark("stopped", f"training was stopped after {phrases.count(done, 'step')}"))
        if self._asked_at is None and self._limits.finishes and trainers.ask_to_finish():
            self._asked_at = done
        if self._asked_at is None or done > self._asked_at + _STEPS_OF_GRACE:
            self._end(reason)

    def _limit_work(self, done: int = 0) -> None:
        limits = self._limits
        if limits.work is None or limits.seconds is None or self._began is None:
            return
        # Ranks stop together only at a step, so an evaluation gets twice as much.
        allowance = 2 if limits.tightest and not done else 1
        is_spent = self._work.total >= allowance * limits.work
        if not is_spent and _training_time() - self._began < allowance * limits.seconds:
            return
        if limits.tightest and (done or steps.finished) < _FEWEST_STEPS_OF_HEAVY_JOB:
            return
        if limits.tightest:
            text = f"training was stopped after {phrases.count(done or steps.finished, 'step')}"
            journal.write(events.Remark("stopped", text))
        if not is_spent:
            outcome = "it was stopped" if limits.tightest else "it got fewer steps and smaller batches"
            text = f"training took over {limits.seconds:g} s of CPU time, so {outcome}"
            journal.write(events.Remark("time limit", text))
        self._end(events.Stopped("work" if is_spent else "time") if limits.tightest else events.Retry("heavy"))


def _training_time() -> float:
    """A smaller batch or fewer steps would not make a long epoch's indices any cheaper."""
    return time.process_time() - position.process.sampler_seconds
