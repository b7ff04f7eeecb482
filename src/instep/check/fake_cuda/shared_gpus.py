"""Real GPUs, as many as the script is to see: device i is the real device i modulo their number."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from instep.check.fake_cuda import callers, groups, settings, substitutions
from instep.check.fake_cuda.arguments import edit_arguments
from instep.check.fake_cuda.interception import CallHandler
from instep.torch_compat import cuda_seams, modes, patch

_TAKE_A_DEVICE = """
    set_device synchronize current_stream default_stream get_device_name get_device_capability get_device_properties
    memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_stats reset_peak_memory_stats
    mem_get_info get_rng_state set_rng_state
""".split()  # noqa: SIM905
_DEVICE_IS_SECOND = {"to", "cuda"}


def real_device(device: Any, gpus: int) -> Any:
    """Any way of naming a device, folded onto the GPUs that exist. Other values pass."""
    if isinstance(device, str) and device.startswith("cuda:"):
        return f"cuda:{real_device(int(device.removeprefix('cuda:')), gpus)}"
    if isinstance(device, torch.device) and device.type == "cuda" and device.index is not None:
        with modes.without_overrides():
            return torch.device("cuda", real_device(device.index, gpus))
    if type(device) is int and device >= gpus:
        substitutions.used("shared-gpus")
        return device % gpus
    return device


def install(gpus: int) -> CallHandler:
    """Returns the function through which torch's calls must go."""

    def fold(given: dict[str, Any]) -> None:
        for name in given.keys() & {"device", "output_device"}:
            given[name] = real_device(given[name], gpus)
        if given.get("device_ids"):
            given["device_ids"] = [real_device(each, gpus) for each in given["device_ids"]]

    def call(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in _DEVICE_IS_SECOND and len(args) > 1:
            args = (args[0], real_device(args[1], gpus), *args[2:])
        if "device" in kwargs:
            kwargs = kwargs | {"device": real_device(kwargs["device"], gpus)}
        return function(*args, **kwargs)

    def restore(storage: Any, location: str) -> torch.UntypedStorage | None:
        real = real_device(location, gpus)
        return None if real == location else torch.serialization.default_restore_location(storage, real)

    for owner in torch.cuda, torch.accelerator:
        callers.replace_per_caller(owner, "device_count", lambda: settings.current.devices)
    for name in _TAKE_A_DEVICE:
        edit_arguments(torch.cuda, name, fold)
    for kind in torch.cuda.device, DistributedDataParallel:
        edit_arguments(kind, "__init__", fold)
    edit_arguments(torch.accelerator, "set_device_index", fold)
    torch.serialization.register_package(cuda_seams.BEFORE_TORCHS_DESERIALIZERS, callers.constant(None), restore)
    patch.wrap(dist, "send", _send)
    patch.wrap(dist, "recv", _receive)
    return call


def _send(send: Callable[..., None], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    """Gloo sends from host memory only, and NCCL from a device only."""
    send(tensor.cpu() if _is_for_gloo(*args, **kwargs) else tensor, *args, **kwargs)


def _receive(receive: Callable[..., int], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> int:
    if not _is_for_gloo(*args, **kwargs):
        return receive(tensor, *args, **kwargs)
    host = tensor.detach().cpu()
    sender = receive(host, *args, **kwargs)
    tensor.detach().copy_(host)
    return sender


def _is_for_gloo(peer: Any = None, group: Any = None, *_: Any, **__: Any) -> bool:
    return groups.replaces_nccl(group)
