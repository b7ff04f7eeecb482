"""Follows learning-rate schedulers, and runs them on into the future of the job."""

import warnings
import weakref
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from instep.check.probes import position
from instep.check.scaling import events
from instep.check.scaling.probes.context import ProbeContext, ScalingProbe
from instep.instrument import hooks, steps, user_code
from instep.instrument.journal import shielded
from instep.report.places import Place
from instep.torch_compat import optimizers

_FORECAST_TICKS = 6000  # past the usual warm-ups, in a few hundredths of a second
_NOT_SETTINGS = {"params", "step"}


@dataclass
class _RateHistory:
    scheduler: Any
    rates: list[float]
    stepped_at: Place | None = None


class _WatchedGroup(dict):
    """A parameter group that knows who set its learning rate."""

    set_at: Place | None = None

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            self.set_at = position.place()
        super().__setitem__(key, value)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class SchedulerProbe(ScalingProbe):
    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._histories: dict[int, _RateHistory] = {}
        self._made_at: weakref.WeakKeyDictionary[Any, Place | None] = weakref.WeakKeyDictionary()
        self._is_stepping = False

    def install(self) -> None:
        self.keep(hooks.on_call(lr_scheduler.LRScheduler, "__init__", self._making))
        for kind in set(filter(lambda each: isinstance(each, type), vars(lr_scheduler).values())):
            if issubclass(kind, lr_scheduler.LRScheduler) and "step" in vars(kind):
                self.keep(hooks.on_call(kind, "step", self._stepping))
        if self.config.forecast:
            self.keep(steps.listen(after=self._forecast))
        self.keep(hooks.on_import("deepspeed.runtime.lr_schedules", self._follow_deepspeed))

    def _follow_deepspeed(self, module: ModuleType) -> None:
        """The schedulers that its config can name are no subclasses of torch's."""
        for kind in (getattr(module, name) for name in module.VALID_LR_SCHEDULES):
            self.keep(hooks.on_call(kind, "__init__", self._making))
            if "step" in vars(kind):
                self.keep(hooks.on_call(kind, "step", self._stepping))

    def groups_of(self, optimizer: Optimizer) -> list[events.ParamGroup]:
        groups = optimizer.param_groups
        found = [events.ParamGroup(settings_of(group), getattr(group, "set_at", None)) for group in groups]
        if self.config.forecast:
            groups[:] = [each if type(each) is not dict else _WatchedGroup(each) for each in groups]
        return found

    def ticks_of(self, optimizer: Optimizer) -> int:
        """-1 where a scheduler follows a metric, so that its count says nothing."""
        history = self._histories.get(_key(optimizer))
        if history and isinstance(history.scheduler, lr_scheduler.ReduceLROnPlateau):
            return -1
        return len(history.rates) - 1 if history else 0

    @shielded
    def _making(self, scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
        self._made_at[scheduler] = position.place()

    @shielded
    def _stepping(self, scheduler: Any, /, *args: Any, **kwargs: Any) -> hooks.After | None:
        if self._is_stepping or optimizers.is_initial_step(user_code.frames()):
            return None
        history = self._histories.setdefault(_key(scheduler.optimizer), _RateHistory(scheduler, [_rate(scheduler)]))
        self._is_stepping = True
        is_counted = history.scheduler is scheduler and not (args or kwargs)
        return lambda result: self._stepped(history, is_counted and result is not hooks.RAISED)

    @shielded
    def _stepped(self, history: _RateHistory, is_counted: bool) -> None:
        self._is_stepping = False
        if is_counted:
            history.rates.append(_rate(history.scheduler))
            history.stepped_at = position.place()

    @shielded
    def _forecast(self, optimizer: Optimizer) -> None:
        if steps.finished + 1 != self.config.steps:
            return
        self._is_stepping = True  # for good: the launch ends with this step
        for history in self._histories.values():
            if ticks := len(history.rates) - 1:
                rates, error = run_on(history.scheduler, history.rates)
                made_at = self._made_at.get(history.scheduler) or next(iter(self._made_at.values()), None)
                self.journal.write(events.ScheduleForecast(made_at, history.stepped_at, ticks, rates, error))


def run_on(scheduler: Any, past: list[float]) -> tuple[list[float], str]:
    """The rates so far and to come, and the error that ended them, unless OneCycleLR has reached its end."""
    rates = list(past)
    try:
        with warnings.catch_warnings(action="ignore"):
            while len(rates) < _FORECAST_TICKS:
                scheduler.step()
                rates.append(_rate(scheduler))
    except Exception as error:
        if not (isinstance(scheduler, lr_scheduler.OneCycleLR) and scheduler.last_epoch >= scheduler.total_steps):
            return rates, repr(error)
    return rates, ""


def _key(optimizer: Optimizer) -> int:
    """The same for an optimizer and for a framework's wrapper of it."""
    return id(next((each for group in optimizer.param_groups for each in group["params"]), None))


def settings_of(group: dict[str, Any]) -> dict[str, float]:
    found: dict[str, float] = {}
    for name, value in group.items():
        if name not in _NOT_SETTINGS:
            parts = (
                {f"{name}[{index}]": each for index, each in enumerate(value)}
                if type(value) is tuple
                else {name: value}
            )
            found |= {key: float(each) for key, each in parts.items() if _is_number(each)}
    return found


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, int | float) and not isinstance(value, bool)


def _rate(scheduler: Any) -> float:
    return float(scheduler.optimizer.param_groups[0]["lr"])
