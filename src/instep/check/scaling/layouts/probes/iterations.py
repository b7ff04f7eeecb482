"""Counts iterations. A pipeline may step an optimizer for each stage where one process steps one."""

from collections.abc import Callable
from typing import Any

import torch

from instep.check.probes import position, timeline
from instep.check.scaling.layouts import events
from instep.check.scaling.probes.context import ProbeContext, ScalingProbe
from instep.check.scaling.probes.gradients import GradientProbe
from instep.check.scaling.probes.models import ModelLabels
from instep.instrument import steps
from instep.instrument.journal import shielded

Listener = Callable[[torch.optim.Optimizer], object]


class Iterations(ScalingProbe):
    """Listeners must not raise."""

    def __init__(self, context: ProbeContext, models: ModelLabels, gradients: GradientProbe) -> None:
        super().__init__(context)
        assert self.config.layout
        self.layout, self.models = self.config.layout, models
        self.number = 0  # it goes up at the first forward pass after a step
        self.backwards = 0
        self.has_begun = self.has_stepped = False  # in this iteration
        self.on_begin: list[Callable[[], object]] = []
        self.before_step: list[Listener] = []  # after any closure
        self.after_step: list[Listener] = []
        self.optimizer: torch.optim.Optimizer | None = None  # whose update is running
        self._gradients = gradients
        self._entered: list[torch.optim.Optimizer] = []

    def install(self) -> None:
        self._gradients.before_writing.append(self._updating)
        self.keep(
            position.listen(forward=self._forward, after_backward=self._finished_backward),
            steps.listen(before=self._entered.append, after=self._stepped),
        )

    @property
    def upcoming(self) -> int:
        """The iteration that a batch which is loaded now is for."""
        return self.number + self.has_stepped

    @property
    def is_compared(self) -> bool:
        return self.number < self.layout.iterations

    @shielded
    def _forward(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if not (self.models.has_optimizer and timeline.is_model(module)):
            return
        if self.has_stepped:
            self.number, self.backwards, self.has_begun, self.has_stepped = self.number + 1, 0, False, False
        if not self.has_begun and self.is_compared:
            self.has_begun = True
            for listener in self.on_begin:
                listener()

    def _finished_backward(self) -> None:
        self.backwards += 1

    def _updating(self) -> None:
        if self._entered and self.is_compared:
            self.optimizer, step = self._entered[-1], self._gradients.current
            event = events.IterationStep(self.number, position.place(), step.backward_at, self.backwards, step.batches)
            self.journal.write(event)
            for listener in self.before_step:
                listener(self.optimizer)

    def _stepped(self, optimizer: torch.optim.Optimizer) -> None:
        for listener in self.after_step if self.optimizer is optimizer else ():
            listener(optimizer)
        self._entered.clear()
        self.optimizer, self.has_stepped = None, True


class LayoutProbe(ScalingProbe):
    def __init__(self, iterations: Iterations) -> None:
        super().__init__(iterations.context)
        self.iterations, self.layout = iterations, iterations.layout
