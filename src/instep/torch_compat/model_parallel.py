"""Which elements of a DTensor a rank holds, values that a collective is still filling, and pipeline stages."""

import sys
from collections.abc import Collection, Iterable
from types import FrameType
from typing import Any

import numpy as np
import torch

from instep.torch_compat import modes, sharding

FSDP_MODULES = "torch.distributed.fsdp", "torch.distributed._composable"


def local_indices(tensor: Any) -> list[np.ndarray]:
    """For each dimension, where this rank's elements lie in the whole. No rank communicates for this."""
    indices = [np.arange(size) for size in tensor.shape]
    if not sharding.is_dtensor(tensor):
        return indices
    mesh = tensor.device_mesh
    for axis, (placement, here) in enumerate(zip(tensor.placements, mesh.get_coordinate(), strict=True)):
        if (dim := getattr(placement, "dim", None)) is not None:
            shape = [len(each) if other == dim else 1 for other, each in enumerate(indices)]
            with modes.without_modes():
                whole = torch.from_numpy(indices[dim].reshape(shape))
                parts, _ = placement._split_tensor(whole, mesh.size(axis), with_padding=False)
                indices[dim] = parts[here].reshape(-1).numpy()
    return indices


def model_parallel_shards(tensor: Any, fsdp_ranks: Collection[int]) -> list[tuple[int, int, int]]:
    """Each dimension that stays sharded once FSDP has gathered the tensor, its number of shards, and this rank's."""
    if not sharding.is_dtensor(tensor):
        return []
    mesh, found = tensor.device_mesh, []
    here = mesh.get_coordinate()
    for axis, placement in enumerate(tensor.placements):
        peers = torch.distributed.get_process_group_ranks(mesh.get_group(axis))
        if hasattr(placement, "dim") and len(peers) > 1 and not {*peers} <= {*fsdp_ranks}:
            found.append((placement.dim, len(peers), here[axis]))
    return found


def mesh_ranks(tensor: Any) -> tuple[int, ...]:
    return tuple(sorted(tensor.device_mesh.mesh.flatten().tolist())) if sharding.is_dtensor(tensor) else ()


def plain_part(tensor: Any) -> torch.Tensor:
    """As `local_part`, also of the result of a functional collective, whose values may not have arrived."""
    local = sharding.local_part(tensor)
    return local.elem if type(local).__name__ == "AsyncCollectiveTensor" else local


def arrived_part(tensor: Any) -> torch.Tensor:
    """As `plain_part`, once any functional collective has filled it. The script's own wait then finds it done."""
    plain = plain_part(tensor)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        with modes.without_modes():
            torch.ops._c10d_functional.wait_tensor(plain)
    return plain


def running_stage(frames: Iterable[FrameType]) -> int | None:
    """The index of the stage of torch.distributed.pipelining that is running in one of these frames."""
    if module := sys.modules.get("torch.distributed.pipelining.stage"):
        for frame in frames:
            if frame.f_globals is vars(module) and hasattr(stage := frame.f_locals.get("self"), "stage_index"):
                return stage.stage_index  # type: ignore[union-attr]
    return None
