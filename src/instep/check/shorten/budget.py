"""Ends a rank when it has done enough, and asks for tighter limits when the job is too heavy for these."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from instep.check import events
from instep.check.launch.plan import Limits
from instep.check.probes import contents, datasets, position, timeline
from instep.check.shorten import loaders, trainers
from instep.instrument import steps

_BACKWARDS_A_STEP = 64  # more than this many without a step, and the script is taken to update its weights by hand
_STEPS_OF_GRACE = 2  # a batch may step several optimizers
_FEWEST_STEPS = 16  # before the number of epochs ends a run; a batch may be a whole epoch


class Budget:
    def __init__(self, limits: Limits, end: Callable[[events.Event], NoReturn]) -> None:
        self._limits, self._end = limits, end
        self._began: float | None = None
        self._sites: dict[int, object] = {}
        self._delivered: events.BatchKey | None = None
        self._dispatched: set[int] = set()
        self._trained: set[tuple[int, int]] = set()
        self._epochs: Counter[object] = Counter()
        self._backwards = 0
        self._asked_at: int | None = None

    def install(self) -> None:
        """Call this last, so that the other listeners have heard of a step before it ends the rank."""
        position.listen(forward=self._forward, after_backward=self._backward)
        steps.listen(after=self._step)
        loaders.listen(began=self._pass, delivered=self._batch)

    def _pass(self, loader: Any, epochs: Any) -> None:
        self._sites[epochs.number] = datasets.made_at(loader)
        if trainers.is_dispatching():  # only rank 0 could count its epochs, and would then stop alone
            self._dispatched.add(epochs.number)

    def _batch(self, key: events.BatchKey, batch: Any) -> None:
        self._delivered = None if key.loader in self._dispatched else key

    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not timeline.is_model(module):
            return
        if self._began is None:
            self._began = _training_time()
            self._weigh(module, (args, kwargs))
        self._mind_the_time()

    def _weigh(self, model: nn.Module, inputs: Any) -> None:
        limits = self._limits
        parameters = sum(each.numel() for each in model.parameters() if not nn.parameter.is_lazy(each))
        elements = sum(each.numel() for each in contents.tensors(inputs))
        if parameters > (limits.parameters or parameters) or elements > (limits.elements or elements):
            self._end(events.Retry("heavy", parameters))

    def _backward(self) -> None:
        self._backwards += 1
        if self._backwards > (_BACKWARDS_A_STEP if not steps.finished else 4 * _BACKWARDS_A_STEP):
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
        self._mind_the_time(done)

    def _finish(self, reason: events.Stopped, done: int) -> None:
        if self._asked_at is None and self._limits.finishes and trainers.ask_to_finish():
            self._asked_at = done
        if self._asked_at is None or done > self._asked_at + _STEPS_OF_GRACE:
            self._end(reason)

    def _mind_the_time(self, done: int = 0) -> None:
        seconds = self._limits.seconds
        if seconds is None or self._began is None or _training_time() - self._began < seconds:
            return
        if not self._limits.tightest:
            self._end(events.Retry("heavy"))
        # Ranks stop together only at a step, so an evaluation gets longer.
        if done >= 2 or (steps.finished >= 2 and _training_time() - self._began > 2 * seconds):
            self._end(events.Stopped("time"))


def _training_time() -> float:
    """A smaller batch or fewer steps would not make a long epoch's indices any cheaper."""
    return time.process_time() - position.sampler_seconds
