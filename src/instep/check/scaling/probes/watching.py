"""The little that this question needs from the first run, which it leaves exactly as it is."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch.amp import GradScaler

from instep.check.probes import position
from instep.check.scaling import events
from instep.check.scaling.probes import clipping, journal
from instep.instrument import steps
from instep.report.places import Place
from instep.torch_compat import patch

_TIMED_STEPS = 8

_began: float | None = None
_scale = 0.0  # of the gradients that are being computed; zero if they are not scaled
_clipped: dict[int, Place | None] = {}  # by the id of a parameter, where it was clipped since the last scaled loss
_unscaled: set[int] = set()


def install() -> None:
    position.listen(forward=_forward)
    steps.listen(after=_stepped)
    clipping.listen(_clipping)
    patch.wrap(torch.nn.DataParallel, "parallel_apply", _replicate)
    patch.wrap(GradScaler, "scale", _scaling)
    for name in ("unscale_", "step"):
        patch.wrap(GradScaler, name, _unscaling)


def _forward(*_: Any) -> None:
    global _began
    if _began is None and torch.is_grad_enabled():
        _began = time.thread_time()


@journal.guarded
def _stepped(optimizer: torch.optim.Optimizer) -> None:
    global _began
    if steps.finished < _TIMED_STEPS:
        size = sum(each.numel() * each.element_size() for group in optimizer.param_groups for each in group["params"])
        journal.write(events.Pace(0.0 if _began is None else time.thread_time() - _began, size))
    _began = None


def _replicate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    journal.once(events.Feature("data-parallel", None))
    return original(*args, **kwargs)


def _scaling(original: Callable[..., Any], scaler: GradScaler, /, *args: Any, **kwargs: Any) -> Any:
    global _scale
    _scale = scaler.get_scale() if scaler.is_enabled() else 0.0
    _clipped.clear()
    _unscaled.clear()
    return original(scaler, *args, **kwargs)


def _clipping(parameters: list[torch.Tensor], limit: float) -> None:
    # A limit that is near the scale was multiplied by it on purpose.
    if _scale > 1 and limit * 100 < _scale:
        _clipped.update(dict.fromkeys({id(each) for each in parameters} - _unscaled, position.place()))


def _unscaling(original: Callable[..., Any], scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    held = {id(each) for group in optimizer.param_groups for each in group["params"]}
    for place in {_clipped[key] for key in held & _clipped.keys()}:
        journal.once(events.Feature("scaled-clip", place, f"{_scale:g}"))
    _unscaled.update(held)
    return original(scaler, optimizer, *args, **kwargs)
