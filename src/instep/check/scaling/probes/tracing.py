"""Records one step, operation by operation."""

import sys
from collections import Counter
from typing import Any

import torch
from torch import nn

from instep.check.probes import position
from instep.check.scaling import events
from instep.check.scaling.layouts.events import BackwardCollective
from instep.check.scaling.probes import sites
from instep.check.scaling.probes.context import ProbeContext, ScalingProbe
from instep.check.scaling.probes.gradients import GradientProbe
from instep.check.scaling.probes.models import ModelLabels
from instep.instrument import fake_device, hooks, operations, steps, user_code
from instep.instrument.journal import shielded
from instep.report.places import Place
from instep.torch_compat import autograd, modes
from instep.torch_compat.modules import BatchNorm

_SAMPLES = 24  # of a rank's values
# The reference's values are those of all ranks and replicas, so it keeps this many times more to hold each rank's.
_SAMPLES_FOR_A_RANK, _SAMPLES_FOR_REPLICAS = 8, 24
_MOST_NUMBERS = 8  # of a call's arguments; more would be data
_MADE_AT = "_instep_made_at"  # an attribute, so that copies of the module have it too


class StepTracer(ScalingProbe):
    def __init__(self, context: ProbeContext, models: ModelLabels, gradients: GradientProbe) -> None:
        super().__init__(context)
        self._models, self._gradients = models, gradients
        self._tracer = operations.OperationTracer(self._write, self._is_wanted)
        self._counts: Counter[tuple[str, int, int]] = Counter()
        self._running: list[nn.Module] = []
        self._from_gradients: set[int] = set()
        factor = _SAMPLES_FOR_A_RANK * len(self.config.lineages) + _SAMPLES_FOR_REPLICAS
        self._samples = _SAMPLES * (factor if self.config.reference else 1)

    def install(self) -> None:
        self.enter(self._tracer)
        self.keep(position.listen(backward=self._backward, after_backward=self._finished_backward))
        self.keep(hooks.on_module_call(self._call), hooks.on_made(BatchNorm, _note_place))
        self.keep(hooks.on_collective(self._collective))

    def _is_wanted(self) -> bool:
        if steps.finished != self.config.traced or self._gradients.current.written or not self._models.has_optimizer:
            return False
        return not (position.process.in_backward or position.is_loading() or sites.is_sharding())

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> hooks.After:
        self._running.append(module)
        return lambda result: self._running.pop()

    @shielded
    def _backward(self) -> None:
        losses = fake_device.tensors_in([position.process.losses], {})
        if self._is_wanted() and losses:
            inputs = [maker for each in losses if (maker := self._tracer.maker_of(each)) is not None]
            readable = type(losses[0]) is torch.Tensor
            self._tracer.add(operations.Operation("backward", 0, losses[0] if readable else None, inputs, (), {}), [])
            with modes.without_overrides():
                functions = autograd.functions_behind(losses)
            for function in functions:
                forward, backward = map(user_code.last_line_of, (function.forward, function.backward))
                if forward and backward:
                    self.journal.once(events.CustomFunction(forward, backward))

    @shielded
    def _collective(self, operator: Any, args: Any, caller: Any) -> None:
        if steps.finished == self.config.traced and autograd.in_backward():
            self.journal.once(BackwardCollective(position.stack()))

    @shielded
    def _finished_backward(self) -> None:
        if self._is_wanted():
            self._tracer.add(operations.Operation("gradients", 0, None, [], (), {}), self._gradients.held())

    @shielded
    def _write(self, result: operations.Operation) -> None:
        name, number = result.name, self._tracer.count - 1
        site = name if name in ("backward", "gradients") else f"{self.context.sites.of_operation(name)}:{result.slot}"
        backward, replica = self._gradients.current.backwards, self._models.replica()
        self._counts[site, backward, replica] += 1
        if name == "gradients" or not self._from_gradients.isdisjoint(result.inputs):
            self._from_gradients.add(number)
        tensor = None if number in self._from_gradients else result.tensor
        sketch, sample = operations.summarise(tensor, self._samples)
        with modes.without_overrides():
            grad, shape = (False, ()) if tensor is None else (tensor.requires_grad, tuple(tensor.shape))
            given = fake_device.tensors_in(result.args, result.kwargs)
            lengths = tuple(each.shape[0] for each in given if each.ndim and not each.is_nested)
        op = events.TracedOp(
            name=name,
            site=site,
            count=self._counts[site, backward, replica] - 1,
            backward=backward,
            replica=replica,
            inputs=result.inputs,
            stack=position.stack(),
            library=_library(),
            module=(self._models.name_of(self._running[-1]) or "") if self._running else "",
            made_at=vars(self._running[-1]).get(_MADE_AT) if self._running else None,
            grad=grad,
            shape=shape,
            sketch=sketch,
            sample=sample,
            numbers=_numbers((*result.args, *result.kwargs.values())),
            facts=_facts(result),
            lengths=lengths,
        )
        self.journal.write(op)


def _note_place(module: nn.Module) -> None:
    vars(module)[_MADE_AT] = position.place()


def _numbers(arguments: tuple[Any, ...]) -> list[float]:
    flat = [each for value in arguments for each in (value if isinstance(value, tuple) else [value])]
    return [float(each) for each in flat[:_MOST_NUMBERS] if type(each) in (int, float)]


def _library() -> Place | None:
    """The line of a library other than torch, if that made the call for the user."""
    for frame in user_code.library_frames(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "contextlib"):
            return user_code.place_of(frame)
    return None


def _facts(result: operations.Operation) -> list[str]:
    facts = ["carried"] if result.kwargs.get("carried") else []
    home = sites.caller().f_globals.get("__name__", "")
    if home == "torch.nn.utils.clip_grad":
        facts.append("clipping")
    if result.name.startswith("dist.") and _is_differentiable():
        facts.append("differentiable")
    if isinstance(result.kwargs.get("weight"), torch.Tensor):
        facts.append("weighted")
    if _has_single_class(result):
        facts.append("single-class")
    if result.tensor is not None and not result.tensor.ndim:
        facts += _trainer_facts(result.name)
    return facts


def _has_single_class(result: operations.Operation) -> bool:
    if result.name not in ("cross_entropy", "log_softmax"):
        return False
    given = dict(zip(("input", "dim"), result.args, strict=False)) | result.kwargs
    with modes.without_overrides():
        shape = given["input"].shape
    dim = min(1, len(shape) - 1) if result.name == "cross_entropy" else given.get("dim")
    return bool(shape) and isinstance(dim, int) and shape[dim] == 1


def _is_differentiable() -> bool:
    """Torch's own autograd functions around collectives reduce the gradient too, unless they run under `no_grad`."""
    for frame in user_code.frames():
        if frame.f_globals.get("__name__", "").startswith(autograd.DIFFERENTIABLE_COLLECTIVES):
            context: Any = frame.f_locals.get("ctx")
            return not autograd.is_custom(context) or bool(context.next_functions)
    return False


def _trainer_facts(operation: str) -> list[str]:
    """What the Hugging Face Trainer's `average_tokens_across_devices` has to do with this number."""
    caller = sites.caller()
    for frame in user_code.frames():
        if frame.f_globals.get("__name__") == "transformers.trainer" and frame.f_code.co_name == "compute_loss":
            if frame is caller and "mul" in operation:
                return ["trainer-multiplies"]
        elif frame.f_globals.get("__name__") == "transformers.trainer" and frame.f_code.co_name == "training_step":
            is_averaged = getattr(frame.f_locals["self"].args, "average_tokens_across_devices", True)
            return [] if is_averaged else ["trainer-local-tokens"]
    return []
