"""What modules keep privately: their own tables, and the module inside each of torch's wrappers."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from instep.torch_compat import zero

BatchNorm = _BatchNorm  # the base of every kind

MODULE_CALL = inspect.unwrap(nn.Module.__call__).__code__  # on the stack while a module runs, under any hooks
COMPILED_CHILD = "_orig_mod"  # of what torch.compile returns
_STOCK, _STOCK_FUNCTIONS = "torch.nn.modules.", ("torch.nn.functional", "torch._C")
_INNER_CHILDREN = COMPILED_CHILD, "_fsdp_wrapped_module", "_checkpoint_wrapped_module"


def inner_module(module: nn.Module) -> nn.Module | None:
    """The module that DDP, DataParallel, FSDP1, DeepSpeed, checkpointing or torch.compile wraps; else None."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return module.module
    if zero.is_engine(module):
        return module._modules.get("module")
    return next((module._modules[name] for name in _INNER_CHILDREN if name in module._modules), None)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table. FSDP may put plain tensors in it, and a name may stand for None."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The live table, so that reading it again shows buffers that were replaced or added."""
    return module._buffers


def saved_buffers(module: nn.Module) -> list[tuple[str, Any]]:
    """Those of its own that are in its `state_dict`."""
    return [pair for pair in module._buffers.items() if pair[0] not in module._non_persistent_buffers_set]


def has_running_statistics(module: nn.Module) -> bool:
    """A normalization layer is known by torch's names for these, which others' layers keep for their checkpoints."""
    return {"running_mean", "running_var"} <= module._buffers.keys()


def is_stock(module: nn.Module) -> bool:
    """Whether it is one of `torch.nn`'s own, and was given no function from elsewhere, such as an activation."""
    if not (_package_of(type(module)).startswith(_STOCK) and _package_of(type(module).forward).startswith(_STOCK)):
        return False
    return all(_package_of(each).startswith(_STOCK_FUNCTIONS) for each in vars(module).values() if callable(each))


def _package_of(value: Any) -> str:
    return getattr(value, "__module__", None) or ""


def runs_only_its_forward(module: nn.Module) -> bool:
    """Whether a call of it runs its class's `forward`, and no hook."""
    hooked = module._forward_hooks or module._forward_pre_hooks or _global_forward_hooks or _global_forward_pre_hooks
    return not (hooked or module._compiled_call_impl or "forward" in module.__dict__)


def is_replica(module: nn.Module) -> bool:
    """Whether DataParallel made it for one forward pass."""
    return getattr(module, "_is_replica", False)


def persistent_state(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters and buffers of its `state_dict`, which itself would run hooks, and perhaps collectives."""
    yield from model.named_parameters()
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                yield name, buffer


def registered(module: Any, name: str) -> Any:
    """Its parameter, buffer or submodule of that name, or None."""
    tables = module._parameters, module._buffers, module._modules
    return next((table[name] for table in tables if name in table), None)


def all_training(model: torch.nn.Module) -> bool:
    """Several times sooner than through `modules()`, which names each."""
    modules: list[Any] = [model]
    for each in modules:
        if each is not None:
            if not each.training:
                return False
            modules += each._modules.values()
    return True
