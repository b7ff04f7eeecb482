"""Makes the whole script compute in float64."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from instep.check.probes import position
from instep.check.scaling import events
from instep.check.scaling.probes.context import ProbeContext, ScalingProbe
from instep.check.scaling.probes.models import ModelLabels
from instep.check.shorten import hooks
from instep.instrument.float64 import WIDER, Float64
from instep.instrument.hooks import on_import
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
        self.keep(on_import("torch.distributed.fsdp", self._widen_fsdp), on_import("deepspeed", self._widen_deepspeed))

    def _widen_fsdp(self, module: ModuleType) -> None:
        self.wrap(module.FullyShardedDataParallel, "__init__", _make_fsdp)

    def _widen_deepspeed(self, module: ModuleType) -> None:
        self.wrap(module.DeepSpeedEngine, "__init__", _make_engine)
        self.wrap(module.zero.Init, "__init__", _begin_partitioning)
        self.wrap(type(module.get_accelerator()), "supported_dtypes", lambda known, own: [*known(own), torch.float64])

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


def _make_fsdp(original: Callable[..., None], wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """FSDP1 asserts that its mixed precision has taken effect."""
    _convert(module)
    original(wrapper, module, *args, **kwargs | ({"mixed_precision": None} if "mixed_precision" in kwargs else {}))


def _make_engine(
    original: Callable[..., None], engine: Any, args: Any, model: nn.Module, *rest: Any, **kwargs: Any
) -> None:
    _convert(model)
    original(engine, args, model, *rest, **kwargs)


def _begin_partitioning(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """ZeRO-3 refuses float64 by name, and gets it when it asks for float32."""
    original(*args, **kwargs | ({"dtype": torch.float32} if kwargs.get("dtype") == torch.float64 else {}))


def _convert(module: nn.Module) -> None:
    """For tensors that came from a file, and so through no operation."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dtype in WIDER and type(tensor) in (torch.Tensor, nn.Parameter):
            tensor.data = tensor.data.to(WIDER[tensor.dtype])
