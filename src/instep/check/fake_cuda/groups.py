"""Replaces NCCL by gloo."""

import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch.distributed import device_mesh

from instep.check.fake_cuda import callers, settings, substitutions
from instep.check.fake_cuda.arguments import edit_arguments
from instep.torch_compat import cuda_seams, patch
from instep.torch_compat.cuda_seams import c10d

_asked: dict[str, Any] = {}  # by group name, the backend that the script believes it has


def install(gpus: int) -> None:
    def where_needed(edit: Callable[[dict[str, Any]], None]) -> Callable[[dict[str, Any]], None]:
        # NCCL refuses two ranks on one GPU.
        return lambda given: edit(given) if gpus < settings.current.devices else None

    edit_arguments(*cuda_seams.NEW_GROUP, where_needed(_use_gloo))
    edit_arguments(c10d, "init_process_group", where_needed(_unbind))
    for module in c10d, device_mesh:  # the second imports it by name
        edit_arguments(module, "new_group", _inherit_backend)
    edit_arguments(c10d, "barrier", where_needed(lambda given: given.update(device_ids=None)))
    callers.replace_per_caller(c10d, "get_backend", _asked_backend(c10d.get_backend))
    callers.replace_per_caller(c10d, "is_nccl_available", callers.constant(True))
    for name in "init_process_group", "new_group", "barrier", "get_backend", "is_nccl_available":
        patch.replace(dist, name, getattr(c10d, name))
    warnings.filterwarnings("ignore", message="Attempted to get default timeout for nccl")
    if not hasattr(dist, "ProcessGroupNCCL"):
        dist.ProcessGroupNCCL = _NoNccl  # type: ignore[misc,assignment]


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


def replaces_nccl(group: Any) -> bool:
    return getattr(group or dist.group.WORLD, "group_name", None) in _asked
