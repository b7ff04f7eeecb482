"""DataParallel without its CUDA primitives. Torch's own code still splits the arguments and builds the replicas.

Replicas run in turn and not in threads, so that the probes see them, and always in the same order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import comm

from instep.check.fake_cuda import substitutions
from instep.torch_compat import cuda_seams, patch


def install() -> None:
    patch.replace(*cuda_seams.CHECK_BALANCE, _announce)
    patch.replace(*cuda_seams.SCATTER, staticmethod(_scatter))
    patch.replace(*cuda_seams.GATHER, staticmethod(_gather))
    patch.replace(*cuda_seams.BROADCAST, staticmethod(_broadcast))
    patch.replace(comm, "broadcast_coalesced", _broadcast_detached)
    for owner in cuda_seams.data_parallel_module, torch.nn.parallel:
        patch.replace(owner, "parallel_apply", _apply_in_turn)


def _announce(device_ids: Sequence[int]) -> None:
    if len(device_ids) > 1:
        substitutions.used("data-parallel")


def _scatter(devices: Sequence[Any], sizes: Sequence[int] | None, dim: int, tensor: Tensor) -> tuple[Tensor, ...]:
    chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(list(sizes), dim)
    return tuple(chunk.cuda(device) for chunk, device in zip(chunks, devices, strict=False))


def _gather(device: Any, dim: int, *tensors: Tensor) -> Tensor:
    parts = [tensor.cpu() if device in ("cpu", -1) else tensor.cuda(device) for tensor in tensors]
    return torch.stack(parts) if dim == 0 and all(part.dim() == 0 for part in parts) else torch.cat(parts, dim)


def _broadcast(devices: Sequence[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
    """The first replica shares the module's memory, so only its buffers' updates last."""
    first = [tensor.view_as(tensor) for tensor in tensors]
    return *first, *(tensor.to(device, copy=True) for device in devices[1:] for tensor in tensors)


def _broadcast_detached(tensors: Sequence[Tensor], devices: Sequence[Any], buffer_size: int = 0) -> list[list[Tensor]]:
    copies = _broadcast(devices, *(tensor.detach() for tensor in tensors))
    return [list(copies[turn * len(tensors) : (turn + 1) * len(tensors)]) for turn in range(len(devices))]


def _apply_in_turn(
    modules: Sequence[torch.nn.Module], inputs: Sequence[Any], kwargs_tup: Any = None, devices: Any = None
) -> list[Any]:
    outputs = []
    for turn, (module, args) in enumerate(zip(modules, inputs, strict=True)):
        args = args if isinstance(args, list | tuple) else (args,)
        with torch.cuda.device(devices[turn] if devices else turn):
            outputs.append(module(*args, **(kwargs_tup[turn] if kwargs_tup else {})))
    return outputs
