"""Finds the model's own parameters again, where FSDP1 or DeepSpeed has put flat ones in their place."""

import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from instep.instrument import hooks, models
from instep.instrument.journal import OnFailure, shielded
from instep.instrument.probe import Probe
from instep.torch_compat import flat_parameters, sharding, zero
from instep.torch_compat.flat_parameters import FlatPart

Parameter = torch.Tensor | FlatPart


class FlatParameters(Probe):
    """It gives the same object for a parameter each time. It keeps flat ones alive, so their ids stay their own."""

    def __init__(self, on_failure: OnFailure | None = None) -> None:
        super().__init__(on_failure)
        self._held: dict[int, list[FlatPart]] = {}  # by the id of what holds them
        self._owned: weakref.WeakKeyDictionary[nn.Module, dict[str, FlatPart]] = weakref.WeakKeyDictionary()
        self._engines: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self) -> None:
        self.keep(hooks.on_import(zero.ENGINE_MODULE, self._follow_deepspeed))
        self.keep(hooks.on_import("torch.distributed.fsdp", self._follow_fsdp))

    def within(self, tensor: torch.Tensor) -> list[Parameter]:
        """The parameters that a tensor of a model or an optimizer stands for: itself, unless it is flat."""
        if id(tensor) not in self._held and (part := flat_parameters.zero_part(tensor)):
            self._held[id(tensor)] = [part]
        return [*self._held.get(id(tensor), [tensor])]

    def tensors_of(self, model: nn.Module) -> Iterator[tuple[str, Parameter, bool]]:
        """As `models.tensors_of` would give them without the wrapper."""
        flattened: dict[FlatPart, str] = {}
        for path, module in models.modules_of(model) if self._owned else ():
            for name, part in self._owned.get(module, {}).items():
                flattened.setdefault(part, path + name)
        yield from ((name, part, True) for part, name in flattened.items())
        for name, tensor, is_parameter in models.tensors_of(model):
            for each in self.within(tensor):
                if not (isinstance(each, FlatPart) and each in flattened):
                    yield name, each, is_parameter

    def groups_of(self, optimizer: Optimizer) -> list[list[Parameter]]:
        engine = self.engine_of(optimizer)
        groups = (
            [each["params"] for each in optimizer.param_groups] if engine is None else zero.trained_parameters(engine)
        )
        return [[each for tensor in group for each in self.within(tensor)] for group in groups]

    def engine_of(self, optimizer: Optimizer) -> Any:
        """DeepSpeed's, if that steps this optimizer."""
        return next((each for each in self._engines if each.basic_optimizer is optimizer), None)

    def _follow_fsdp(self, module: ModuleType) -> None:
        self.keep(hooks.on_made(module.FullyShardedDataParallel, self._add_fsdp))

    def _follow_deepspeed(self, module: ModuleType) -> None:
        self.keep(hooks.on_made(module.DeepSpeedEngine, self._engines.add))

    @shielded
    def _add_fsdp(self, wrapper: nn.Module) -> None:
        for module, name, part in flat_parameters.fsdp_parts(wrapper):
            self._owned.setdefault(module, {})[name] = part
            self._held.setdefault(id(part.holder), []).append(part)


def weights_of(parameter: Parameter) -> sharding.Shard:
    return parameter.weights() if isinstance(parameter, FlatPart) else sharding.shard_of(parameter)


def holder_of(parameter: Parameter) -> torch.Tensor:
    return parameter.holder if isinstance(parameter, FlatPart) else parameter
