"""Parameters that FSDP1 or ZeRO-3 has flattened, of which each rank holds one run of elements."""

import sys
from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from instep.torch_compat import zero
from instep.torch_compat.sharding import Shard


class FlatPart(ABC):
    """Stands for one parameter of the model, as a vector. Its methods use no collective."""

    def __init__(self, holder: torch.Tensor, elements: int) -> None:
        self.holder = holder  # what `parameters()` gives for it, which may hold others too
        self.shape = torch.Size([elements])

    @property
    def requires_grad(self) -> bool:
        return self.holder.requires_grad

    def numel(self) -> int:
        return self.shape[0]

    @abstractmethod
    def weights(self) -> Shard:
        """A view of this rank's elements."""

    @abstractmethod
    def gradient(self) -> Shard | None:
        """None unless this rank has its part of the reduced gradient where the script can reach it."""

    def gathered(self) -> torch.Tensor | None:
        """A view of a copy of all its elements, if the next forward pass will use that without gathering again."""
        return None


class _FsdpPart(FlatPart):
    def __init__(self, handle: Any, index: int) -> None:
        flat = handle.flat_param
        super().__init__(flat if flat._params is None else flat._params[index], flat._numels[index])
        self._is_in_flat = flat._params is None  # without `use_orig_params`
        self._flat, info = flat, flat._shard_param_infos[index]
        self._shares = handle.world_size if handle.uses_sharded_strategy else 1
        self._start = info.intra_param_start_idx or 0
        self._window = slice(info.offset_in_shard or 0, (info.offset_in_shard or 0) + (info.numel_in_shard or 0))

    def weights(self) -> Shard:
        return self._shard(getattr(self._flat, "_local_shard", self._flat).data[self._window])

    def gradient(self) -> Shard | None:
        """Within `no_sync` the gradient is whole, and not yet reduced."""
        if (gradient := self.holder.grad) is None:
            return None
        if self._is_in_flat:
            return self._shard(gradient[self._window]) if gradient.shape == self._flat._sharded_size else None
        return self._shard(gradient.view(-1)) if gradient.numel() == self._window.stop - self._window.start else None

    def _shard(self, local: torch.Tensor) -> Shard:
        return Shard(local, (self._start,) if self._shares > 1 else None, self._shares)


class _ZeroPart(FlatPart):
    holder: Any

    def weights(self) -> Shard:
        """The last partitions are padded."""
        partition, group = self.holder.ds_tensor.data, self.holder.ds_process_group
        start, shares = min(dist.get_rank(group) * partition.numel(), self.numel()), dist.get_world_size(group)
        return Shard(partition[: self.numel() - start], (start,) if shares > 1 else None, shares)

    def gradient(self) -> None:
        return None

    def gathered(self) -> torch.Tensor | None:
        return self.holder.data.view(-1) if self.holder.numel() == self.numel() else None


def fsdp_parts(wrapper: Any) -> list[tuple[nn.Module, str, FlatPart]]:
    """What this FSDP1 wrapper has flattened, apart from those inside it: each part with its module and its name."""
    handle = wrapper._handle
    infos = handle.flat_param._param_infos if handle else ()
    return [(info.module, info.param_name, _FsdpPart(handle, index)) for index, info in enumerate(infos)]


def fsdp_replicas(model: nn.Module) -> dict[int, tuple[int, ...]]:
    """By id, the ranks that hold the same elements of each parameter that FSDP1 shards in part, or not at all."""
    found: dict[int, tuple[int, ...]] = {}
    for wrapper in _fsdp_wrappers(model):
        if wrapper._comm_hook:  # a hook may let replicas diverge between averages
            continue
        is_sharded = wrapper._handle.uses_sharded_strategy
        if group := getattr(wrapper, "_inter_node_pg", None) if is_sharded else wrapper.process_group:
            flat, ranks = wrapper._handle.flat_param, tuple(sorted(dist.get_process_group_ranks(group)))
            found |= dict.fromkeys(map(id, flat._params or [flat]), ranks)
    return found


def shard_groups(model: nn.Module) -> set[tuple[int, ...]]:
    """The ranks among which FSDP1 or ZeRO-3 divides the model's parameters."""
    if zero.is_engine(model):
        return {tuple(sorted(zero.sharding_ranks(model)))} if any(map(zero_part, model.parameters())) else set()
    sharded = (each for each in _fsdp_wrappers(model) if each._handle.uses_sharded_strategy)
    return {tuple(sorted(dist.get_process_group_ranks(each.process_group))) for each in sharded}


def _fsdp_wrappers(model: nn.Module) -> list[Any]:
    """Those that hold parameters."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [
        each for each in model.modules() if fsdp and isinstance(each, fsdp.FullyShardedDataParallel) and each._handle
    ]


def zero_part(parameter: Any) -> FlatPart | None:
    """None unless ZeRO-3 has partitioned it."""
    return _ZeroPart(parameter, parameter.ds_numel) if getattr(parameter, "ds_tensor", None) is not None else None
