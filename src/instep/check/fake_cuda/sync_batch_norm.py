"""CPU stand-ins for the five CUDA kernels of SyncBatchNorm. Its own code, and so its collectives, run as they are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from instep.check.fake_cuda import substitutions
from instep.instrument import fake_device
from instep.torch_compat import patch


def install() -> None:
    for kernel in _KERNELS:
        patch.replace(torch, kernel.__name__, kernel)
    patch.wrap(torch.nn.SyncBatchNorm, "forward", _forward)


def _forward(forward: Callable[..., Tensor], module: torch.nn.Module, input: Tensor) -> Tensor:
    if fake_device.index_of(input) is None:  # torch refuses it, and the mark may only have been lost
        input = input.clone()
        fake_device.mark(input, fake_device.thread.device)
    return forward(module, input)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_dimensions(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))


def batch_norm_stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    substitutions.used("sync-batch-norm")
    variance, mean = torch.var_mean(_wide(input), _other_dimensions(input), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    counts = counts.to(means.dtype)
    total = counts.sum()
    shares = (counts / total).unsqueeze(1)
    mean = (means * shares).sum(0)
    variance = ((invstds.pow(-2) - eps + (means - mean).square()) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
    if running_var is not None:
        running_var.lerp_((variance * total / (total - 1)).to(running_var.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    output = (input - _per_channel(mean, input)) * _per_channel(scale, input)
    return (output if bias is None else output + _per_channel(bias, input)).to(input.dtype)


def batch_norm_backward_reduce(
    grad: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *needed: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    sum_dy = _wide(grad).sum(_other_dimensions(input))
    sum_dy_xmu = (grad * (input - _per_channel(mean, input))).sum(_other_dimensions(input))
    return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.clone()


def batch_norm_backward_elemt(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    along_input = (input - _per_channel(mean, input)) * _per_channel(invstd.square() * sum_dy_xmu / total, input)
    scale = invstd if weight is None else invstd * weight
    return ((grad - _per_channel(sum_dy / total, input) - along_input) * _per_channel(scale, input)).to(input.dtype)


_KERNELS: list[Callable[..., Any]] = [
    batch_norm_stats,
    batch_norm_gather_stats_with_counts,
    batch_norm_elemt,
    batch_norm_backward_reduce,
    batch_norm_backward_elemt,
]
