"""Records a sample of each tensor of one iteration, with its gradient, and what the tensor was computed from.

Float64 values are practically unique, so a sample that is chosen by value finds the same elements in any layout.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from instep.check.probes import position
from instep.check.scaling.layouts import events
from instep.check.scaling.layouts.probes.iterations import Iterations, LayoutProbe
from instep.check.scaling.layouts.probes.parameters import Fills, ParameterKeys, storage_of
from instep.check.scaling.probes import sites
from instep.check.scaling.probes.recorded_values import MOST_ELEMENTS
from instep.instrument import fake_device, hooks, operations, sketches, user_code
from instep.instrument.journal import shielded
from instep.instrument.operations import Operation
from instep.instrument.tensors import array_of
from instep.torch_compat import autograd, model_parallel, modes

_MOST_BYTES = 64 << 20  # of one process's samples


class _Tracer(operations.OperationTracer):
    """Also follows DTensors, parameters, views of constants, and each autograd.Function as one operation."""

    def __init__(self, probe: "ValueProbe") -> None:
        super().__init__(lambda result: None, probe.is_wanted)
        self._probe = probe
        self._aliases = WeakIdKeyDictionary()  # for a view: its number, and its storage's when it was made
        self._parameters: dict[str, int] = {}
        self._is_constant: list[bool] = []  # no parameter has a part in it
        self._is_pending = False  # the collective that was just called has not finished

    storage_of = staticmethod(storage_of)

    def maker_of(self, tensor: torch.Tensor) -> int | None:
        if isinstance(tensor, nn.Parameter) and (key := self._probe.keys.key_of(tensor)):
            if key not in self._parameters:
                self._parameters[key] = self.count
                self._probe.read(key)
                self.add(Operation("parameter", 0, None, [], (), {"key": key}), [])
            return self._parameters[key]
        stored = super().maker_of(tensor)
        number, then = self._aliases.get(tensor, (None, None))
        return number if number is not None and then == stored else stored

    def add(self, result: Operation, tensors: list[torch.Tensor]) -> None:
        is_filled = not (self._is_pending or result.name.startswith(operations.UNWRITTEN))
        tensor = tensors[0] if tensors and is_filled else result.tensor
        is_learned = result.name == "parameter" or (tensor is not None and tensor.requires_grad)
        self._is_constant.append(not is_learned and all(self._is_constant[each] for each in result.inputs))
        self._probe.write(self.count, result._replace(tensor=tensor))
        super().add(result, tensors)

    def add_alias(self, result: Operation) -> None:
        assert result.tensor is not None
        self._aliases[result.tensor] = self.count, super().maker_of(result.tensor)
        self.add(result, [])

    def numbers_of(self, tensors: list[torch.Tensor]) -> list[int]:
        for each in tensors:
            if self.maker_of(each) is None and storage_of(each) is not None:
                self.add(Operation("constant", 0, None, [], (), {}), [each])
        return list(dict.fromkeys(number for each in tensors if (number := self.maker_of(each)) is not None))

    def fail(self, error: Exception, function: str) -> None:
        self._probe.fail(error, function)

    def _see(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = getattr(function, "__name__", "")
        if isinstance(result, torch.Tensor | tuple | list) or name == "__setitem__" or name in operations.COLLECTIVES:
            self._follow(name, function, args, kwargs, result)

    @shielded
    def _follow(self, name: str, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        outputs = fake_device.tensors_in([result], {})
        if (isinstance(result, tuple | list) and not outputs) or _is_fsdp(sites.caller().f_globals.get("__name__", "")):
            return
        with modes.without_overrides():
            if not autograd.is_plain_eager():
                return
            given = [] if name.startswith("new_") or name.endswith("_like") else fake_device.tensors_in(args, kwargs)
            self.numbers_of(given)
            before, self._is_pending = self.count, name in operations.COLLECTIVES and not outputs and result is not None
            super()._see(function, args, kwargs, result)
            self._is_pending = False
            for view in outputs if self.count == before else ():
                if (base := next((each for each in given if storage_of(each) is storage_of(view)), view)) is not view:
                    self._viewed(name, base, view)

    def _viewed(self, name: str, base: torch.Tensor, view: torch.Tensor) -> None:
        if (number := self.maker_of(base)) is None or base.is_nested or view.is_nested:
            return
        if view.numel() < base.numel() and self._is_constant[number]:
            return self.add_alias(Operation(name, 0, view, [number], (), {}))
        self._aliases[view] = number, super().maker_of(view)
        if view.numel() < base.numel():
            self._probe.note_cut(number, model_parallel.plain_part(base), model_parallel.plain_part(view))


class ValueProbe(LayoutProbe):
    def __init__(self, iterations: Iterations, keys: ParameterKeys, fills: Fills, read: Callable[[str], None]) -> None:
        """`read` is told the key of each parameter that an operation is given."""
        super().__init__(iterations)
        self.keys, self.read, self._fills = keys, read, fills
        self._tracer = _Tracer(self)
        self._bytes = 0
        self._have_gradients: set[int] = set()

    def install(self) -> None:
        apply = vars(torch.autograd.Function)["apply"]  # a class method, written in C++ from torch 2.14 on

        def applying(function: type, /, *args: Any, **kwargs: Any) -> Any:
            result = apply.__get__(None, function)(*args, **kwargs)
            if self.is_wanted():
                self._applied(function, args, result)
            return result

        self.replace(torch.autograd.Function, "apply", classmethod(applying))
        self.keep(hooks.on_backward(self._backward))
        if torch.distributed.is_available():
            self.keep(hooks.on_collective(self._collective))
        self.enter(self._tracer)

    def is_wanted(self) -> bool:
        iterations = self.iterations
        if iterations.upcoming != self.layout.traced or iterations.optimizer or not iterations.models.has_optimizer:
            return False
        return not (autograd.in_backward() or position.is_loading())

    @shielded
    def write(self, number: int, result: Operation) -> None:
        tensor, name = result.tensor, result.name
        stack = self._fills.stack_of(tensor) if name == "constant" and tensor is not None else position.stack()
        values, is_whole = b"", True
        if tensor is not None and self._is_sampled(name, tensor):
            flat = array_of(model_parallel.arrived_part(tensor)).reshape(-1)
            positions, is_repeated = sketches.sampled_positions(flat, self.layout.samples)
            values, is_whole = flat[positions].astype(np.float64).tobytes(), len(positions) < self.layout.samples
            self._bytes += len(values) * (1 + tensor.requires_grad)
            if tensor.requires_grad and len(positions):
                where = getattr(tensor, "placements", None), flat.size, positions, is_repeated
                tensor.register_hook(partial(self._write_gradient, number, *where))
        event = events.TracedValue(
            name=name,
            inputs=result.inputs,
            stack=stack,
            key=result.kwargs["key"] if name == "parameter" else "",
            shape=() if tensor is None or tensor.is_nested else tuple(tensor.shape),
            values=values,
            is_whole=is_whole,
            requires_grad=tensor is not None and tensor.requires_grad,
            numbers=[float(each) for each in result.args if type(each) in (int, float)],
            backward_at=result.kwargs["backward_at"] if name == "apply" else None,
        )
        self.journal.write(event)

    def note_cut(self, number: int, base: torch.Tensor, view: torch.Tensor) -> None:
        kept = set(zip(view.shape, view.stride(), strict=True))
        cut = [each for each in zip(base.shape, base.stride(), strict=True) if each not in kept and each[0] > 1]
        if self.config.reference and len(cut) == 1 and (stride := cut[0][1]):
            start = int(view.storage_offset() - base.storage_offset()) // stride
            self.journal.once(events.SlicedView(number, start, *cut[0]))

    def _is_sampled(self, name: str, tensor: torch.Tensor) -> bool:
        plain = model_parallel.plain_part(tensor)
        if not self.layout.samples or not operations.is_readable(plain) or plain.is_complex():
            return False
        if self._bytes > _MOST_BYTES:
            self.journal.once(events.TraceCutShort())
            return False
        return name != "constant" or plain.numel() <= MOST_ELEMENTS

    @shielded
    def _write_gradient(
        self, number: int, placements: Any, size: int, positions: np.ndarray, is_repeated: np.ndarray, gradient: Any
    ) -> None:
        if gradient is None or number in self._have_gradients:
            return
        self._have_gradients.add(number)
        with modes.without_overrides():
            values = np.full(len(positions), np.nan)
            if getattr(gradient, "placements", None) == placements and gradient.layout == torch.strided:
                flat = array_of(model_parallel.arrived_part(gradient)).reshape(-1)
                values = np.where(is_repeated, values, flat[positions]) if flat.size == size else values
        self.journal.write(events.TracedGradient(number, values.tobytes()))

    @shielded
    def _applied(self, function: Any, args: tuple[Any, ...], result: Any) -> None:
        with modes.without_overrides():
            if not _is_fsdp(function.__module__) and autograd.is_plain_eager():
                given = fake_device.tensors_in(args, {})
                facts = {"backward_at": user_code.last_line_of(function.backward)}
                for output in fake_device.tensors_in([result], {}):
                    inputs = self._tracer.numbers_of([*given, output])
                    self._tracer.add_alias(Operation("apply", 0, output, inputs, (), facts))

    @shielded
    def _backward(self, call: hooks.BackwardCall) -> None:
        if self.is_wanted() and (call.accumulates or not call.keeps_graph):
            with modes.without_overrides():
                inputs = self._tracer.numbers_of([each for each in call.roots if isinstance(each, torch.Tensor)])
                self._tracer.add(Operation("backward" if call.accumulates else "grad", 0, None, inputs, (), {}), [])

    @shielded
    def _collective(self, operator: Any, args: Any, caller: Any) -> None:
        if self.layout.samples and autograd.in_backward():
            self.journal.once(events.BackwardCollective(position.stack()))


def _is_fsdp(module: str) -> bool:
    return module.startswith(model_parallel.FSDP_MODULES)
