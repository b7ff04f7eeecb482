"""Gives a process the weights of each iteration, and records what happens to their gradients up to the update."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from instep.check.probes import draws, position
from instep.check.scaling.layouts import events, weights
from instep.check.scaling.layouts.probes.iterations import Iterations, LayoutProbe
from instep.check.scaling.layouts.probes.parameters import ParameterKeys, storage_of
from instep.check.scaling.probes.schedules import settings_of
from instep.instrument import fake_device, hooks, operations, sketches
from instep.instrument.journal import shielded
from instep.instrument.tensors import array_of, fill
from instep.torch_compat import autograd, model_parallel, modes, sharding

_BUCKETS = 128  # of a sketch, which then gives a distance to about 6%
_MOST_STATES = 32  # of one gradient in one iteration


class _WriteMode(TorchFunctionMode):
    def __init__(self, probe: "LayoutStepProbe") -> None:
        super().__init__()
        self._probe = probe

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if args and (name == "__set__" or name in operations.COLLECTIVES or operations.is_in_place(name)):
            self._probe.writing(f"dist.{name}" if name in operations.COLLECTIVES else name, args[0])
        return function(*args, **(kwargs or {}))


class LayoutStepProbe(LayoutProbe):
    def __init__(self, iterations: Iterations, keys: ParameterKeys) -> None:
        super().__init__(iterations)
        self._keys = keys
        self._pieces: dict[str, list[events.Piece]] = defaultdict(list)  # by this process's key
        self._parameters: dict[str, torch.Tensor] = {}
        self._states: dict[str, list[events.GradientState]] = defaultdict(list)
        self._updating: list[tuple[str, bool, list[bytes], dict[str, float]]] = []
        self._by_storage: dict[int, list[str]] | None = None  # the keys of the gradients on each
        self._backwards = 0  # in the last iteration

    def install(self) -> None:
        self.iterations.on_begin.append(self._begin)
        self.iterations.before_step.append(self._before_step)
        self.iterations.after_step.append(self._after_step)
        self.keep(hooks.on_backward(self._backward))
        self.enter(_WriteMode(self))

    def _begin(self) -> None:
        if not self._parameters:
            for piece in self.layout.pieces:
                if self.config.reference or piece.rank == position.rank():
                    self._pieces[piece.target if self.config.reference else piece.key].append(piece)
            self._parameters = {key: self._keys.parameter(key) for key in self._pieces}
        self._states.clear()
        for key in self._parameters:
            self._load(key, self.iterations.number)

    def _load(self, key: str, iteration: int) -> None:
        local = model_parallel.plain_part(self._parameters[key])
        with draws.unobserved():
            if self.config.reference:
                return fill(local, weights.assembled(self.layout, key, iteration))
            (piece,), array = self._pieces[key], array_of(local)  # padding keeps its values
            array[piece.in_local] = weights.given(self.layout, piece.target, iteration)[piece.in_target]
        fill(local, array)

    @shielded
    def _backward(self, call: hooks.BackwardCall) -> None:
        """A small loss leaves clipping out, and a large one brings it in, however the script clips."""
        self._by_storage = None
        iterations, scales = self.iterations, self.layout.loss_scales
        scale = scales[iterations.number] if iterations.number < len(scales) else 1
        is_retry = iterations.number and iterations.backwards >= self._backwards  # after a step that was skipped
        if scale != 1 and not (autograd.in_backward() or (is_retry and scale > 1)):
            with modes.without_overrides():
                for root in call.roots:
                    if isinstance(root, torch.Tensor) and root.numel() == 1 and root.requires_grad:
                        root.register_hook(lambda gradient: gradient * scale)

    def writing(self, name: str, written: Any) -> None:
        iterations = self.iterations
        if iterations.has_begun and not (iterations.optimizer or position.thread.depth or autograd.in_backward()):
            self._note_states(name, written)

    @shielded
    def _note_states(self, name: str, written: Any) -> None:
        if not self.iterations.backwards or not self._parameters:
            return
        with modes.without_overrides():
            if self._by_storage is None:
                self._by_storage = defaultdict(list)
                for key, each in self._parameters.items():
                    if each.grad is not None:
                        self._by_storage[id(storage_of(each.grad))].append(key)
            storages = {id(storage_of(each)) for each in fake_device.tensors_in([written], {})}
            keys = [key for storage in storages for key in self._by_storage.get(storage, ())]
            if name == "__set__":  # of `.grad`, or of its `.data`
                keys += [key for key, each in self._parameters.items() if each is written and each.grad is not None]
                self._by_storage = None
            for key in keys:
                if len(self._states[key]) < _MOST_STATES:
                    self._states[key].append(self._state(key, name))

    def _state(self, key: str, call: str) -> events.GradientState:
        parameter: Any = self._parameters[key]
        gradient, stack, backwards = parameter.grad, position.stack(), self.iterations.backwards
        if gradient is not None and sharding.is_dtensor(parameter) and gradient.placements != parameter.placements:
            if call:  # only at the step is it certain that all ranks are here
                return events.GradientState(call, stack, backwards, [])
            with torch.no_grad():
                gradient = gradient.redistribute(placements=parameter.placements)
        return events.GradientState(call, stack, backwards, self._sketches(key, gradient))

    def _sketches(self, key: str, tensor: torch.Tensor | None) -> list[bytes]:
        if tensor is None:
            array = np.zeros(model_parallel.plain_part(self._parameters[key]).shape)
        else:
            array = array_of(model_parallel.arrived_part(tensor) if tensor.layout == torch.strided else tensor)
        found: dict[tuple[events.Runs, ...], bytes] = {}
        for piece in self._pieces[key]:
            if piece.index not in found:
                part = array[piece.in_target if self.config.reference else piece.in_local]
                found[piece.index] = sketches.sketch(np.asarray(part), _BUCKETS).tobytes()
        return [found[piece.index] for piece in self._pieces[key]]

    @shielded
    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        groups = [(settings_of(group), group["params"]) for group in optimizer.param_groups]
        settings = {id(each): own for own, parameters in groups for each in parameters}
        with modes.without_overrides():
            for key, each in self._parameters.items():
                if id(each) in settings and each.requires_grad:
                    self._states[key].append(self._state(key, ""))
                    self._updating.append((key, each.grad is not None, self._sketches(key, each), settings[id(each)]))

    @shielded
    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """FSDP may gather the next iteration's weights before any module is called."""
        number, self._backwards = self.iterations.number, self.iterations.backwards
        with modes.without_overrides():
            for key, has_gradient, before, settings in self._updating:
                states, after = self._states.pop(key), self._sketches(key, self._parameters[key])
                self.journal.write(events.ParameterStep(number, key, has_gradient, states, before, after, settings))
            frozen = [key for key, each in self._parameters.items() if not each.requires_grad]
        if number + 1 < self.layout.iterations:
            for key in (*frozen, *(each[0] for each in self._updating)):
                if sharding.is_dtensor(self._parameters[key]):
                    self._load(key, number + 1)
        self._updating.clear()
