"""DDP and device meshes (and so FSDP2 and tensor parallelism) on the pretend device."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from instep.rehearsal import audience, substitutions
from instep.rehearsal.arguments import edit_arguments
from instep.torch_internals import cuda_seams, patch, pretend

_INPUT_DEVICE = "_instep_input_device"


def install() -> None:
    edit_arguments(DistributedDataParallel, "__init__", _drop_device_ids)
    patch.wrap(DistributedDataParallel, "forward", _move_inputs)
    patch.replace(*cuda_seams.REFUSE_SYNC_BATCH_NORM, audience.constant(None))
    edit_arguments(DeviceMesh, "__init__", _mesh_on_cpu)


def _drop_device_ids(given: dict[str, Any]) -> None:
    if given["device_ids"]:
        vars(given["self"])[_INPUT_DEVICE] = pretend.index_named(given["device_ids"][0])
    given.update(device_ids=None, output_device=None)


def _move_inputs(forward: Callable[..., Any], model: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
    """With `device_ids`, DDP copies its inputs to the device."""
    index = vars(model).get(_INPUT_DEVICE)
    if index is not None and any(_is_on_host(leaf) for leaf in cuda_seams.leaves((args, kwargs))):
        args, kwargs = cuda_seams.map_only(torch.Tensor, lambda tensor: tensor.cuda(index), (args, kwargs))
    return forward(model, *args, **kwargs)


def _is_on_host(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and pretend.index_of(value) is None


def _mesh_on_cpu(given: dict[str, Any]) -> None:
    if given["device_type"] == "cuda":
        substitutions.used("mesh")
        pretend.in_use = True
        given["device_type"] = "cpu"
