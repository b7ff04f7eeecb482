"""Makes the whole script compute in float64."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from instep.check.probes import position
from instep.check.scaling import events
from instep.check.scaling.probes.context import ProbeContext, ScalingProbe
from instep.check.scaling.probes.models import ModelLabels
from instep.check.shorten import hooks
from instep.instrument.float64 import WIDER, Float64
from instep.instrument.journal import shielded
from instep.instrument.probe import Handle


class Float64Script(ScalingProbe):
    def __init__(self, context: ProbeContext, models: ModelLabels) -> None:
        super().__init__(context)
        self._models = models

    def install(self) -> None:
        self.keep(Handle(partial(torch.set_default_dtype, torch.get_default_dtype())))
        torch.set_default_dtype(torch.float64)
        self.wrap(torch, "set_default_dtype", lambda original, dtype: None)
        self.enter(Float64(self._rounded))
        self.wrap(nn.parallel.DistributedDataParallel, "__init__", _make_ddp)
        self.keep(position.listen(forward=self._forward))
        self.replace(hooks.installed(), "waives_dtypes", True)

    @shielded
    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._models.name_of(module) is None:
            _convert(module)

    def _rounded(self) -> None:
        if self._models.has_optimizer:
            self.journal.once(events.Feature("lower-precision", position.place()))


def _make_ddp(original: Callable[..., None], wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    _convert(module)
    original(wrapper, module, *args, **kwargs)


def _convert(module: nn.Module) -> None:
    """For tensors that came from a file, and so through no operation."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dtype in WIDER and type(tensor) in (torch.Tensor, nn.Parameter):
            tensor.data = tensor.data.to(WIDER[tensor.dtype])
