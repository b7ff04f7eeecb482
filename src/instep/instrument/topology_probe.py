"""Learns, inside a rank, what process groups and DTensor placements declare of the topology."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from instep.instrument import hooks, models
from instep.instrument.journal import OnFailure, shielded
from instep.instrument.models import ModelRegistry
from instep.instrument.probe import Probe
from instep.instrument.topology import GradientGroup, ModelLayout, ParameterLayout
from instep.torch_compat import ddp, sharding

_LOCAL, _UNDECLARED = ParameterLayout("local"), ParameterLayout("undeclared")


def layout_of(parameter: torch.Tensor, registry: ModelRegistry) -> ParameterLayout:
    if (ranks := sharding.replica_ranks(parameter)) is not None:
        return ParameterLayout("dtensor", ranks)
    if (wrapper := registry.wrapper_of(parameter)) and (model := wrapper.model()) is not None:
        on_purpose = id(parameter) in wrapper.ignored or ddp.uses_local_sgd(model)
        return _LOCAL if on_purpose else ParameterLayout("ddp", wrapper.ranks)
    return _LOCAL if ddp.is_flat_shard(parameter) else _UNDECLARED


class TopologyProbe(Probe):
    """Writes a `ModelLayout` for each DDP as it is made, and for each model that it is given."""

    def __init__(self, write: Callable[[ModelLayout], object], on_failure: OnFailure | None = None) -> None:
        super().__init__(on_failure)
        self.registry = ModelRegistry(on_failure)
        self._write = write

    def install(self) -> None:
        self.registry.install()
        self.keep(self.registry, hooks.on_ddp_made(self._add_ddp))

    @shielded
    def add_model(self, model: nn.Module, prefix: str = "") -> None:
        """Call it as the model first runs, since FSDP shards it in place at some time before that."""
        groups = dict.fromkeys(tuple(sorted({*sharding.fsdp_ranks(each)})) for each in model.modules())
        held = ((prefix + name, tensor) for name, tensor, is_parameter in models.tensors_of(model) if is_parameter)
        parameters = tuple((name, layout_of(tensor, self.registry)) for name, tensor in held)
        self._write(ModelLayout(tuple(GradientGroup(ranks, sharded=True) for ranks in groups if ranks), parameters))

    @shielded
    def _add_ddp(self, model: DistributedDataParallel) -> None:
        self._write(ModelLayout((GradientGroup(self.registry.wrappers[id(model)].ranks),)))
