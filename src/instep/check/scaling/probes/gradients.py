"""Records each optimizer step: its gradients before and after clipping, its settings, and what led up to it."""

import functools
import math
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from instep.check.events import BatchKey
from instep.check.probes import position
from instep.check.scaling import events
from instep.check.scaling.probes.clipping import ClippingProbe
from instep.check.scaling.probes.context import ProbeContext, ScalingProbe
from instep.check.scaling.probes.flat_parameters import Parameter, holder_of
from instep.check.scaling.probes.models import ModelLabels
from instep.check.scaling.probes.schedules import SchedulerProbe
from instep.check.shorten import loaders
from instep.instrument import hooks, sketches, steps, user_code
from instep.instrument.journal import shielded
from instep.instrument.tensors import array_of
from instep.library import nested
from instep.report.places import Place
from instep.torch_compat import modes, sharding, zero
from instep.torch_compat.flat_parameters import FlatPart

_BUCKETS = 512  # of a sketch, which then gives a distance to about 3%
_LARGE = 2_000_000  # parameters, from which a replay saves the time and memory of updates that it would overwrite

Sketch = tuple[bytes, bool]


class _Clipped(NamedTuple):
    before: Sketch | None  # the gradient
    place: Place | None
    limit: float
    is_of_shard: bool  # the norm was that of this rank's shards alone


@dataclass
class StepSoFar:
    backwards: int = 0
    backward_at: Place | None = None
    batches: list[BatchKey] = field(default_factory=list)
    inputs: int = 0
    sizes: list[int] = field(default_factory=list)
    inputs_read: int = -1  # for which backward pass
    written: bool = False


class GradientProbe(ScalingProbe):
    def __init__(self, context: ProbeContext, models: ModelLabels, schedulers: SchedulerProbe) -> None:
        super().__init__(context)
        self.current = StepSoFar()
        self.before_writing: list[Callable[[], None]] = []
        self._models, self._schedulers = models, schedulers
        self._unclipped: dict[int, _Clipped] = {}  # by the parameter's id
        self._after_backward: dict[int, Sketch | None] = {}
        self._hidden: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._stepping: list[Optimizer] = []

    def install(self) -> None:
        self.keep(
            position.listen(forward=self._forward, backward=self._backward, after_backward=self._finished_backward)
        )
        self.keep(loaders.listen(delivered=lambda key, batch: self.current.batches.append(key)))
        self.keep(
            steps.listen(before=self._begin_step, after=self._stepped),
            register_optimizer_step_pre_hook(self._before_step),
            hooks.on_call(nn.parallel.DistributedDataParallel, "register_comm_hook", self._hooked),
        )
        self.include(ClippingProbe(self._clipping))

    def held(self) -> list[torch.Tensor]:
        """The gradients of all optimizers' parameters, at the end of a backward pass."""
        with modes.without_modes():
            kept = [holder_of(each).grad for _, each in self._models.trained()]
        return [sharding.local_part(each) for each in (*kept, *position.process.returned.values()) if each is not None]

    def _hooked(self, /, *args: Any, **kwargs: Any) -> None:
        self.journal.once(events.Feature("comm-hook", position.place()))

    @shielded
    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        current = self.current
        if torch.is_grad_enabled() and current.inputs_read != current.backwards:
            given = nested.tensors((args, kwargs), nested.batch_children)
            first = next((each for each in given if not each.is_nested), None)
            if first is not None and first.grad_fn is None:
                current.inputs_read = current.backwards
                current.sizes += first.shape[:1]
                current.inputs += sketches.checksum(array_of(sharding.local_part(first)))

    def _backward(self) -> None:
        self.current.backward_at = position.place()

    @shielded
    def _finished_backward(self) -> None:
        self.current.backwards += 1
        self._unclipped.clear()
        if steps.finished == self.config.traced:
            self._after_backward.update({id(each): _sketch(each) for _, each in self._models.trained()})

    @shielded
    def _clipping(self, parameters: list[torch.Tensor], limit: float, is_local: bool) -> None:
        if limit == math.inf:  # this is how scripts measure the norm
            return
        place = position.place()
        for each in (each for tensor in parameters for each in self._models.flat.within(tensor)):
            if id(each) not in self._unclipped:
                is_of_shard = is_local and isinstance(each, FlatPart) and each.weights().shares > 1
                self._unclipped[id(each)] = _Clipped(_sketch(each), place, limit, is_of_shard)

    def _begin_step(self, optimizer: Optimizer) -> None:
        """DeepSpeed clips within its step, by the norm over all ranks, so only the gradient before that is compared."""
        if steps.engine is None:
            self._stepping.append(optimizer)
        else:
            self._write(optimizer)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Lightning runs forward, backward and clipping inside the step, in its closure."""
        if not self._stepping or self._stepping.pop() is not optimizer:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._write(optimizer)

        @functools.wraps(closure)
        def observed() -> Any:
            loss = closure()
            if not self.current.written:
                self._write(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": observed}
        return (args[0], observed, *args[2:]), kwargs

    def _stepped(self, optimizer: Optimizer) -> None:
        if not self.current.written:
            self._write(optimizer)
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient
        self.current = StepSoFar()

    @shielded
    def _write(self, optimizer: Optimizer) -> None:
        current = self.current
        current.written = True
        for listener in self.before_writing:
            listener()
        if self.config.role == "record" and not steps.finished and not position.rank():
            self.journal.write(events.UserFiles(_user_files()))
        named = list(self._models.parameters_of(optimizer))
        engine = steps.engine
        final = {id(each): (_sketch if engine is None else _sketch_under_deepspeed)(each) for _, each in named}
        clipped = {key: self._unclipped.pop(key) for key in final if key in self._unclipped}
        stages: dict[events.Stage, dict[int, Sketch | None]] = {"final": final}
        if seen := {key: each.before for key, each in clipped.items() if each.before}:
            stages["unclipped"] = final | seen
        if self._after_backward and engine is None:
            stages["backward"] = self._after_backward
        clip, groups = next(iter(clipped.values()), None), self._schedulers.groups_of(optimizer)
        engine_limit = 0.0 if engine is None else engine.gradient_clipping()
        if engine_limit:
            groups[0].settings["gradient_clipping"] = float(engine_limit)
        is_missed = engine is not None and clipped and not (seen or engine_limit)
        is_of_shard = engine is None and any(each.is_of_shard for each in clipped.values())
        number, made_at = self._models.optimizers.get(optimizer, (0, None))
        step = events.OptimizerStep(  # torch's ZeroRedundancyOptimizer keeps the real one in `optim`
            place=position.place(),
            is_plain_sgd=not engine_limit and type(getattr(optimizer, "optim", optimizer)) is torch.optim.SGD,
            number=number,
            made_at=made_at,
            backward_at=current.backward_at,
            clipped_at=clip and clip.place,
            clip_limit=clip and clip.limit,
            backwards=current.backwards,
            batches=current.batches,
            inputs=current.inputs % (1 << 64),
            sizes=current.sizes,
            groups=groups,
            gradients={stage: _listed(named, found) for stage, found in stages.items()},
            ticks=self._schedulers.ticks_of(optimizer),
            clip_sees="nothing" if is_missed else "shard" if is_of_shard else "all",
        )
        self.journal.write(step)
        if self.config.role == "replay" and engine is None and sum(each.numel() for _, each in named) > _LARGE:
            for each in dict.fromkeys(holder_of(each) for _, each in named):
                self._hidden.append((each, each.grad))
                each.grad = None


def _user_files() -> list[str]:
    """A lazy module would be loaded by any plain read of an attribute."""
    modules = (each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType))
    paths = {
        path for each in modules if isinstance(path := object.__getattribute__(each, "__dict__").get("__file__"), str)
    }
    paths.update(frame.f_code.co_filename for frame in user_code.user_frames())
    return sorted(os.path.abspath(path) for path in paths if user_code.is_user_file(path))


def _listed(named: Iterable[tuple[str, Parameter]], found: dict[int, Sketch | None]) -> list[events.GradientSketch]:
    return [events.GradientSketch(name, *sketch) for name, each in named if (sketch := found.get(id(each)))]


def _sketch(parameter: Parameter) -> Sketch | None:
    if isinstance(parameter, FlatPart):
        with modes.without_modes():
            shard = parameter.gradient()
        return shard and _sketch_of(shard, parameter.shape)
    gradient = position.process.returned.get(id(parameter), parameter.grad)
    return None if gradient is None else _sketch_of(sharding.shard_of(gradient), gradient.shape)


def _sketch_under_deepspeed(parameter: Parameter) -> Sketch | None:
    gradient = zero.full_gradient(holder_of(parameter))
    return None if gradient is None else _sketch_of(sharding.shard_of(gradient), gradient.shape)


def _sketch_of(shard: sharding.Shard, shape: torch.Size) -> Sketch:
    local, start, shares = shard
    array = array_of(local)
    if start is not None:
        part, array = array, np.zeros(tuple(shape), array.dtype)
        array[sharding.window(start, part.shape)] = part
    return (sketches.sketch(array, _BUCKETS) * shares).tobytes(), start is not None
