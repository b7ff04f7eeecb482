"""What runs otherwise on CUDA: fused attention, capturable optimizers, CUDA graphs and TorchScript."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch
import wrapt

from instep.check.fake_cuda import placement, substitutions
from instep.check.fake_cuda.callers import constant
from instep.torch_compat import cuda_seams, patch


def install() -> None:
    patch.wrap(*cuda_seams.ALLOW_PLAIN_ATTENTION, _keep_plain_attention)
    wrapt.register_post_import_hook(_allow_flex_attention, "torch.nn.attention.flex_attention")
    wrapt.register_post_import_hook(_keep_plain_layers, "transformers.modeling_utils")
    wrapt.register_post_import_hook(_hide_triton, "transformers.utils")
    patch.wrap(torch.optim.Optimizer, "add_param_group", _not_capturable)
    patch.replace(torch.cuda, "make_graphed_callables", _ungraphed)
    patch.replace(torch.cuda, "CUDAGraph", _Unplayable)
    for kind in cuda_seams.SCRIPTED:
        patch.wrap(kind, "__call__", _run_on_the_inputs_device)


def _run_on_the_inputs_device(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """No mode sees into TorchScript, whose dropout would draw from the host's generator."""
    return placement.call(original, "torchscript", args, kwargs)


def _keep_plain_attention(original: Callable[[bool], None], allowed: bool) -> None:
    """The CPU's only fused attention has no dropout, so a script that asks for fused kernels alone would get none."""
    if not allowed:
        substitutions.used("attention")


def _allow_flex_attention(module: ModuleType) -> None:
    """It refuses gradients on a CPU for want of a compiled kernel, and nothing is compiled here."""
    patch.replace(module, cuda_seams.REFUSE_FLEX_ATTENTION, constant(None))


def _keep_plain_layers(module: ModuleType) -> None:
    """Transformers swaps layers for CUDA binaries from the Hub."""

    def set_use_kernels(model: Any, use_kernels: bool, *args: Any, **kwargs: Any) -> None:
        if use_kernels:
            substitutions.used("hub-kernels")

    if hasattr(module.PreTrainedModel, "set_use_kernels"):
        patch.replace(module.PreTrainedModel, "set_use_kernels", set_use_kernels)


def _hide_triton(module: ModuleType) -> None:
    """Triton comes with a CUDA build of torch, and TRL gives it every CUDA tensor unless Transformers has none."""
    for owner in module, module.import_utils:
        if hasattr(owner, "is_triton_available"):
            patch.replace(owner, "is_triton_available", constant(False))


def _not_capturable(original: Callable[..., None], optimizer: torch.optim.Optimizer, param_group: Any) -> None:
    original(optimizer, param_group)
    if optimizer.param_groups[-1].get("capturable"):
        optimizer.param_groups[-1]["capturable"] = False


def _ungraphed(callables: Any, *args: Any, **kwargs: Any) -> Any:
    substitutions.used("graphs")
    return callables


class _Unplayable:
    def __init__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("instep check cannot replay a CUDA graph without a GPU: turn graphs off, or use one")
