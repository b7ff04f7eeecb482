"""Records each optimizer step: its gradients before and after clipping, its settings, and what led up to it."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from instep.check.events import BatchKey
from instep.check.probes import contents, position
from instep.check.scaling import events
from instep.check.scaling.probes import clipping, journal, models, schedules
from instep.check.shorten import loaders
from instep.instrument import sketches, steps
from instep.instrument.tensors import array_of
from instep.report.places import Place
from instep.torch_compat import modes, patch, sharding

_BUCKETS = 512
_LARGE = 2_000_000  # parameters, from which a replay saves the time and memory of updates that it would overwrite

Sketch = tuple[bytes, bool]


@dataclass
class _Step:
    backwards: int = 0
    backward_at: Place | None = None
    batches: list[BatchKey] = field(default_factory=list)
    inputs: int = 0
    sizes: list[int] = field(default_factory=list)
    inputs_read: int = -1  # for which backward pass
    written: bool = False


current = _Step()
on_written: list[Callable[[], None]] = []

_unclipped: dict[int, tuple[Sketch | None, Place | None, float]] = {}  # by the parameter's id
_after_backward: dict[int, Sketch | None] = {}
_hidden: list[tuple[torch.Tensor, torch.Tensor | None]] = []
_stepping: list[Optimizer] = []


def install() -> None:
    position.listen(forward=_forward, backward=_backward, after_backward=_finished_backward)
    loaders.listen(delivered=lambda key, batch: current.batches.append(key))
    steps.listen(before=_stepping.append, after=_stepped)
    register_optimizer_step_pre_hook(_before_step)
    clipping.listen(_clipping)
    patch.wrap(nn.parallel.DistributedDataParallel, "register_comm_hook", _hooked)


def held() -> list[torch.Tensor]:
    """The gradients of all optimizers' parameters, at the end of a backward pass."""
    with modes.without_modes():
        kept = [each.grad for optimizer in list(models.optimizers) for _, each in models.parameters_of(optimizer)]
    return [sharding.shard_of(each).local for each in (*kept, *position.returned.values()) if each is not None]


def _hooked(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    journal.once(events.Feature("comm-hook", position.place()))
    original(*args, **kwargs)


@journal.guarded
def _forward(module: nn.Module, args: Any, kwargs: Any) -> None:
    if torch.is_grad_enabled() and current.inputs_read != current.backwards:
        first = next((each for each in contents.tensors((args, kwargs)) if not each.is_nested), None)
        if first is not None and first.grad_fn is None:
            current.inputs_read = current.backwards
            current.sizes += first.shape[:1]
            current.inputs += sketches.checksum(array_of(sharding.shard_of(first).local))


def _backward() -> None:
    current.backward_at = position.place()


@journal.guarded
def _finished_backward() -> None:
    current.backwards += 1
    _unclipped.clear()
    if steps.finished == journal.orders.traced:
        trained = (each for optimizer in list(models.optimizers) for _, each in models.parameters_of(optimizer))
        _after_backward.update({id(each): _sketch(each) for each in trained})


@journal.guarded
def _clipping(parameters: list[torch.Tensor], limit: float) -> None:
    place = position.place()
    if limit < math.inf:  # an infinite limit is how scripts measure the norm
        _unclipped.update(
            {id(each): (_sketch(each), place, limit) for each in parameters if id(each) not in _unclipped}
        )


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Lightning runs forward, backward and clipping inside the step, in its closure."""
    if not _stepping or _stepping.pop() is not optimizer:
        return None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        return _write(optimizer)

    @functools.wraps(closure)
    def observed() -> Any:
        loss = closure()
        if not current.written:
            _write(optimizer)
        return loss

    return (args, kwargs | {"closure": observed}) if "closure" in kwargs else ((args[0], observed, *args[2:]), kwargs)


def _stepped(optimizer: Optimizer) -> None:
    global current
    if not current.written:
        _write(optimizer)
    while _hidden:
        parameter, gradient = _hidden.pop()
        parameter.grad = gradient
    current = _Step()


@journal.guarded
def _write(optimizer: Optimizer) -> None:
    current.written = True
    for listener in on_written:
        listener()
    named = list(models.parameters_of(optimizer))
    final = {id(each): _sketch(each) for _, each in named}
    clipped = {key: _unclipped.pop(key) for key in final if key in _unclipped}
    stages: dict[events.Stage, dict[int, Sketch | None]] = {"final": final}
    if clipped:
        stages["unclipped"] = final | {key: each[0] for key, each in clipped.items()}
    if _after_backward:
        stages["backward"] = _after_backward
    _, clipped_at, limit = next(iter(clipped.values()), (None, None, None))
    number, made_at = models.optimizers.get(optimizer, (0, None))
    step = events.Step(
        place=position.place(),
        optimizer=type(getattr(optimizer, "optim", optimizer)).__name__,
        number=number,
        made_at=made_at,
        backward_at=current.backward_at,
        clipped_at=clipped_at,
        clip_limit=limit,
        backwards=current.backwards,
        batches=current.batches,
        inputs=current.inputs % (1 << 64),
        sizes=current.sizes,
        groups=schedules.groups_of(optimizer),
        gradients={stage: _listed(named, found) for stage, found in stages.items()},
        ticks=schedules.ticks_of(optimizer),
    )
    journal.write(step)
    if journal.orders.role == "replay" and sum(each.numel() for _, each in named) > _LARGE:
        _hidden.extend((each, each.grad) for _, each in named)
        for _, each in named:
            each.grad = None


def _listed(named: Iterable[tuple[str, torch.Tensor]], found: dict[int, Sketch | None]) -> list[events.Gradient]:
    return [events.Gradient(name, *sketch) for name, each in named if (sketch := found.get(id(each)))]


def _sketch(parameter: torch.Tensor) -> Sketch | None:
    if (gradient := position.returned.get(id(parameter), parameter.grad)) is None:
        return None
    local, start, shares = sharding.shard_of(gradient)
    array = array_of(local)
    if start is not None:
        part, array = array, np.zeros(tuple(gradient.shape), array.dtype)
        array[sharding.window(start, part.shape)] = part
    return (sketches.sketch(array, _BUCKETS) * shares).tobytes(), start is not None
