"""NCCL, played by gloo."""

import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from instep.rehearsal import audience, stage, substitutions
from instep.rehearsal.arguments import edit_arguments
from instep.torch_internals import cuda_seams, patch
from instep.torch_internals.cuda_seams import c10d

_asked: dict[str, Any] = {}  # by group name, the backend that the script believes it has

# Older and newer names of the two collectives between one large tensor and a small one on each rank.
_FLAT = ["all_gather_into_tensor", "all_gather_single", "reduce_scatter_tensor", "reduce_scatter_single"]


def install(gpus: int) -> None:
    def where_needed(edit: Callable[[dict[str, Any]], None]) -> Callable[[dict[str, Any]], None]:
        # NCCL refuses two ranks on one GPU.
        return lambda given: edit(given) if gpus < stage.current.devices else None

    edit_arguments(*cuda_seams.NEW_GROUP, where_needed(_use_gloo))
    edit_arguments(c10d, "init_process_group", where_needed(_unbind))
    edit_arguments(c10d, "new_group", _inherit_backend)
    edit_arguments(c10d, "barrier", where_needed(lambda given: given.update(device_ids=None)))
    audience.two_faced(c10d, "get_backend", _asked_backend(c10d.get_backend))
    audience.two_faced(c10d, "is_nccl_available", audience.constant(True))
    patch.wrap(c10d, "all_gather", _all_gather)
    flat = [name for name in _FLAT if hasattr(c10d, name)]
    for name in flat:
        edit_arguments(c10d, name, _flatten)
    for name in "init_process_group", "new_group", "barrier", "get_backend", "is_nccl_available", "all_gather", *flat:
        patch.replace(dist, name, getattr(c10d, name))
    warnings.filterwarnings("ignore", message="Attempted to get default timeout for nccl")
    if not hasattr(dist, "ProcessGroupNCCL"):
        dist.ProcessGroupNCCL = _NoNccl  # type: ignore[attr-defined,misc,assignment]


class _NoNccl:
    """Lets a script build NCCL's options on a build of torch that has no NCCL."""

    class Options(SimpleNamespace):
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            super().__init__(is_high_priority_stream=is_high_priority_stream, config=SimpleNamespace())


def _unbind(given: dict[str, Any]) -> None:
    device = given["device_id"]
    if device is not None and given["backend"] is None and getattr(device, "type", "cuda") == "cuda":
        given["backend"] = "nccl"
    given["device_id"] = None


def _inherit_backend(given: dict[str, Any]) -> None:
    if given["backend"] is None and dist.is_initialized():
        given["backend"] = _asked.get(dist.group.WORLD.group_name)  # type: ignore[union-attr]


def _use_gloo(given: dict[str, Any]) -> None:
    backend = given["backend"]
    _asked.pop(given["group_name"], None)
    if "nccl" in backend:
        substitutions.used("nccl")
        _asked[given["group_name"]] = backend
    if "nccl" in backend or backend == dist.Backend.UNDEFINED:
        given.update(backend=dist.Backend("gloo"), backend_options=None)
    given["device_id"] = None


def _asked_backend(original: Callable[..., Any]) -> Callable[..., Any]:
    def get_backend(group: Any = None) -> Any:
        real = original(group)
        return _asked.get((group or dist.group.WORLD).group_name, real)  # type: ignore[union-attr]

    return get_backend


def _plays_nccl(group: Any) -> bool:
    return getattr(group or dist.group.WORLD, "group_name", None) in _asked


def _flatten(given: dict[str, Any]) -> None:
    """NCCL counts elements only, while gloo wants the large tensor to be the small ones joined along dimension 0."""
    names = list(given)[:2]
    small, large = sorted(names, key=lambda name: given[name].numel())
    if _plays_nccl(given["group"]) and given[large].is_contiguous():
        shape = given[small].shape
        if not shape:
            given[small] = given[small].view(1)
        if given[small].numel() and given[large].numel() % given[small].numel() == 0:
            given[large] = given[large].view(-1, *shape[1:])


def _all_gather(
    original: Callable[..., Any], tensor_list: Any, tensor: torch.Tensor, group: Any = None, async_op: bool = False
) -> Any:
    """NCCL gathers tensors of different sizes, by a broadcast from each rank; gloo refuses them."""
    if not _plays_nccl(group) or all(each.shape == tensor.shape for each in tensor_list):
        return original(tensor_list, tensor, group=group, async_op=async_op)
    own = tensor_list[dist.get_rank(group)]
    own.detach().copy_(tensor.detach().reshape(own.shape))
    works = [dist.broadcast(each, group=group, group_src=rank, async_op=True) for rank, each in enumerate(tensor_list)]
    for work in works:
        work.wait()
    return works[-1] if async_op else None
