"""DDP, FSDP1 and device meshes (and so FSDP2 and tensor parallelism) on the fake device."""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from instep.check.fake_cuda import callers, substitutions
from instep.check.fake_cuda.arguments import edit_arguments
from instep.instrument import fake_device
from instep.torch_compat import cuda_seams, patch

_INPUT_DEVICE = "_instep_input_device"
_mesh_types: dict[str, str] = {}


def install() -> None:
    edit_arguments(DistributedDataParallel, "__init__", _drop_device_ids)
    patch.wrap(DistributedDataParallel, "forward", _move_inputs)
    patch.replace(*cuda_seams.REFUSE_SYNC_BATCH_NORM, callers.constant(None))
    callers.replace_attribute_per_caller(
        DistributedDataParallel, "device", lambda model, device: fake_device.as_cuda_device(device)
    )
    callers.replace_attribute_per_caller(DistributedDataParallel, "device_ids", _device_ids)
    edit_arguments(DeviceMesh, "__init__", _mesh_on_cpu)
    callers.replace_attribute_per_caller(DeviceMesh, "device_type", lambda mesh, kind: _mesh_types.get(kind, kind))
    wrapt.register_post_import_hook(_patch_fsdp, "torch.distributed.fsdp")


def _drop_device_ids(given: dict[str, Any]) -> None:
    if given["device_ids"]:
        vars(given["self"])[_INPUT_DEVICE] = fake_device.index_named(given["device_ids"][0])
    given.update(device_ids=None, output_device=None)


def _device_ids(model: DistributedDataParallel, real: None) -> list[int] | None:
    return [vars(model)[_INPUT_DEVICE]] if _INPUT_DEVICE in vars(model) else real


def _move_inputs(forward: Callable[..., Any], model: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
    """With `device_ids`, DDP copies its inputs to the device."""
    index = vars(model).get(_INPUT_DEVICE)
    if index is not None and any(_is_on_host(leaf) for leaf in cuda_seams.leaves((args, kwargs))):
        args, kwargs = cuda_seams.map_only(torch.Tensor, lambda tensor: tensor.cuda(index), (args, kwargs))
    return forward(model, *args, **kwargs)


def _is_on_host(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and fake_device.index_of(value) is None


def _patch_fsdp(module: ModuleType) -> None:
    def on_cpu(given: dict[str, Any]) -> None:
        index = fake_device.index_named(given["device_id"])
        given["device_id"] = fake_device.STAND_INS[fake_device.thread.device if index is None else index]

    edit_arguments(module.FullyShardedDataParallel, "__init__", on_cpu)
    home, refusal = cuda_seams.REFUSE_TO_SYNC_FSDP
    patch.replace(sys.modules[home], refusal, callers.constant(None))
    # For a checkpoint it moves the gathered weights to the CPU and frees the old memory, which here is the same.
    home, handle, offload = cuda_seams.OFFLOAD_GATHERED_FSDP
    patch.replace(getattr(sys.modules[home], handle), offload, lambda handle: nullcontext())
    if not hasattr(torch.cpu.Stream, "synchronize"):  # CPU offload waits for its gradients
        torch.cpu.Stream.synchronize = callers.constant(None)  # type: ignore[attr-defined]


def _mesh_on_cpu(given: dict[str, Any]) -> None:
    # Where the script has not touched CUDA, a mesh chooses the device. `fully_shard` makes its own, for the CPU.
    if not fake_device.in_use and "device" not in vars(fake_device.thread) and "LOCAL_RANK" in os.environ:
        fake_device.thread.device = int(os.environ["LOCAL_RANK"])
    if given["device_type"] == "cuda":
        substitutions.used("mesh")
        fake_device.in_use = True
        given["device_type"] = "cpu"
        _mesh_types["cpu"] = "cuda"  # for all meshes, since torch makes the slices of this one from its real type
