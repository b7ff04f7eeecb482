"""Makes the whole script compute in float64."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from instep.check.probes import position
from instep.check.scaling import events
from instep.check.scaling.probes import journal, models
from instep.check.shorten import hooks
from instep.instrument.float64 import WIDER, Float64
from instep.torch_compat import patch


def install() -> None:
    torch.set_default_dtype(torch.float64)
    patch.wrap(torch, "set_default_dtype", lambda original, dtype: None)
    _mode.__enter__()
    patch.wrap(nn.parallel.DistributedDataParallel, "__init__", _wrap)
    position.listen(forward=_forward)
    hooks.waives_dtypes = True


def widen(tensors: Iterable[torch.Tensor]) -> None:
    """For those that came from a file, and so through no operation."""
    for tensor in tensors:
        if tensor.dtype in WIDER and type(tensor) in (torch.Tensor, nn.Parameter):
            tensor.data = tensor.data.to(WIDER[tensor.dtype])


def _wrap(original: Callable[..., None], wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    widen([*module.parameters(), *module.buffers()])
    original(wrapper, module, *args, **kwargs)


@journal.guarded
def _forward(module: nn.Module, args: Any, kwargs: Any) -> None:
    if module not in models.module_names:
        widen([*module.parameters(), *module.buffers()])


def _narrow() -> None:
    if models.begun:
        journal.once(events.Feature("narrow", position.place()))


# Held here, since torch 2.9 frees a mode that only its stack holds as soon as a tensor is printed.
_mode = Float64(_narrow)
