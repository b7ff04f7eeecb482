"""Makes the whole script compute in float64."""

import ast
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from instep.probes import imports, position
from instep.probes.scaling import models, notes
from instep.records import scaling
from instep.torch_internals import patch, promotion


def install() -> None:
    torch.set_default_dtype(torch.float64)
    patch.wrap(torch, "set_default_dtype", lambda original, dtype: None)
    promotion.Float64(_narrow).__enter__()
    patch.wrap(nn.parallel.DistributedDataParallel, "__init__", _wrap)
    position.listen(forward=_forward)
    imports.add_pass("float64", _without_dtype_assertions)


def widen(tensors: Iterable[torch.Tensor]) -> None:
    """For those that came from a file, and so through no operation."""
    for tensor in tensors:
        if tensor.dtype in promotion.WIDER and type(tensor) in (torch.Tensor, nn.Parameter):
            tensor.data = tensor.data.to(promotion.WIDER[tensor.dtype])


def _without_dtype_assertions(tree: ast.Module, text: str) -> ast.Module:
    """The script has met them in its own precision, and cannot meet them in this one."""
    for node in ast.walk(tree):
        match node:
            case ast.Assert(test) | ast.If(test, [ast.Raise()], []) if ".dtype" in ast.unparse(test):
                node.test = ast.copy_location(ast.Constant(isinstance(node, ast.Assert)), test)
    return tree


def _wrap(original: Callable[..., None], wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    widen([*module.parameters(), *module.buffers()])
    original(wrapper, module, *args, **kwargs)


@notes.guarded
def _forward(module: nn.Module, args: Any, kwargs: Any) -> None:
    if module not in models.module_names:
        widen([*module.parameters(), *module.buffers()])


def _narrow() -> None:
    if models.begun:
        notes.once(scaling.Feature("narrow", position.place()))
