"""A rank's part of a DTensor, where it lies in the whole, and which ranks FSDP shards over."""

import math
import sys
from typing import Any, NamedTuple

import torch

from instep.torch_compat import zero

DTENSOR_MODULE = "torch.distributed.tensor"


class Shard(NamedTuple):
    local: torch.Tensor
    start: tuple[int, ...] | None  # None for a tensor that is whole
    shares: int  # how many ranks' parts add up to the whole


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get(DTENSOR_MODULE)
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Any:
    """This rank's part of a DTensor, read without any operation; anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """Those that a tensor subclass says it is made of."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [each for name in names if isinstance(each := getattr(tensor, name), torch.Tensor)]


def replica_ranks(tensor: Any) -> tuple[int, ...] | None:
    """The ranks that hold the same piece of a DTensor as this one does; None for another tensor."""
    if not is_dtensor(tensor):
        return None
    here = tensor.device_mesh.get_coordinate()
    if here is None:
        return ()
    index = tuple(slice(None) if each.is_replicate() else at for each, at in zip(tensor.placements, here, strict=True))
    return tuple(sorted(tensor.device_mesh.mesh[index].flatten().tolist()))


def mesh_ranks(tensor: Any) -> tuple[int, ...]:
    """All ranks of a DTensor's mesh; none for another tensor."""
    return tuple(sorted(tensor.device_mesh.mesh.flatten().tolist())) if is_dtensor(tensor) else ()


def shard_of(tensor: Any) -> Shard:
    """As `local_part`, with its place in the whole."""
    if not is_dtensor(tensor):
        return Shard(tensor, None, 1)
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = tensor.device_mesh, tensor.placements
    adding = [axis for axis, each in enumerate(placements) if not each.is_replicate() and not each.is_partial("avg")]
    shares = math.prod(mesh.size(axis) for axis in adding)
    if shares == 1:
        return Shard(local_part(tensor), None, 1)
    _, start = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    return Shard(local_part(tensor), tuple(start), shares)


def window(start: tuple[int, ...], shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))


def fsdp_ranks(module: Any) -> list[int]:
    """The ranks with which FSDP or ZeRO reduces this module's gradients; none if the module is neither's."""
    if zero.is_engine(module):
        return zero.sharding_ranks(module)
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and isinstance(module, fsdp.FullyShardedDataParallel):
        groups = filter(None, (module.process_group, getattr(module, "_inter_node_pg", None)))
        return [rank for group in groups for rank in torch.distributed.get_process_group_ranks(group)]
    if fsdp and isinstance(module, fsdp.FSDPModule):
        state = module._get_fsdp_state()
        held = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        return [rank for each in held if each for rank in each.mesh_info.mesh.mesh.flatten().tolist()]
    return []
