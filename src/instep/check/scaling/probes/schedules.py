"""Follows learning-rate schedulers, and runs them on into the future of the job."""

import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from instep.check.probes import position
from instep.check.scaling import events
from instep.check.scaling.probes import journal
from instep.instrument import steps, user_code
from instep.report.places import Place
from instep.torch_compat import patch

_FORECAST_TICKS = 6000
_NOT_SETTINGS = {"params", "step"}


@dataclass
class _Course:
    scheduler: Any
    rates: list[float]
    stepped_at: Place | None = None


class _Group(dict):
    """A parameter group that knows who set its learning rate."""

    set_at: Place | None = None

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            self.set_at = position.place()
        super().__setitem__(key, value)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


_courses: dict[int, _Course] = {}
_made_at: "weakref.WeakKeyDictionary[Any, Place | None]" = weakref.WeakKeyDictionary()
_depth = 0


def install() -> None:
    patch.wrap(lr_scheduler.LRScheduler, "__init__", _made)
    for kind in vars(lr_scheduler).values():
        if isinstance(kind, type) and issubclass(kind, lr_scheduler.LRScheduler) and "step" in vars(kind):
            patch.wrap(kind, "step", _tick)
    if journal.orders.forecast:
        steps.listen(after=_forecast)


def groups_of(optimizer: Optimizer) -> list[events.Group]:
    groups = [events.Group(_settings(group), getattr(group, "set_at", None)) for group in optimizer.param_groups]
    if journal.orders.forecast:
        optimizer.param_groups[:] = [
            each if type(each) is not dict else _Group(each) for each in optimizer.param_groups
        ]
    return groups


def ticks_of(optimizer: Optimizer) -> int:
    """-1 where a scheduler follows a metric, so that its count says nothing."""
    course = _courses.get(_key(optimizer))
    if course and isinstance(course.scheduler, lr_scheduler.ReduceLROnPlateau):
        return -1
    return len(course.rates) - 1 if course else 0


def _key(optimizer: Optimizer) -> int:
    """The same for an optimizer and for a framework's wrapper of it."""
    return id(next((each for group in optimizer.param_groups for each in group["params"]), None))


def _settings(group: dict[str, Any]) -> dict[str, float]:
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


def _made(original: Callable[..., None], scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
    _made_at[scheduler] = position.place()
    original(scheduler, *args, **kwargs)


def _tick(original: Callable[..., None], scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
    global _depth
    if _depth or any(frame.f_code.co_name == "_initial_step" for frame in user_code.frames()):
        return original(scheduler, *args, **kwargs)
    course = _courses.setdefault(_key(scheduler.optimizer), _Course(scheduler, [_rate(scheduler)]))
    _depth += 1
    try:
        original(scheduler, *args, **kwargs)
    finally:
        _depth -= 1
    if course.scheduler is scheduler and not (args or kwargs):
        course.rates.append(_rate(scheduler))
        course.stepped_at = position.place()


@journal.guarded
def _forecast(optimizer: Optimizer) -> None:
    global _depth
    if steps.finished + 1 != journal.orders.steps:
        return
    _depth += 1
    for course in _courses.values():
        scheduler, rates = course.scheduler, list(course.rates)
        if len(rates) == 1:
            continue
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # some refuse to run past their end
            while len(rates) < _FORECAST_TICKS:
                scheduler.step()
                rates.append(_rate(scheduler))
        made_at = _made_at.get(scheduler) or next(iter(_made_at.values()), None)
        journal.write(events.Schedule(made_at, course.stepped_at, len(course.rates) - 1, rates))
