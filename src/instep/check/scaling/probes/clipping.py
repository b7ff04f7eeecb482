"""Tells of gradients that are about to be clipped."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.nn import utils

from instep.instrument import hooks
from instep.instrument.probe import Probe

_LIMITS = {"clip_grad_norm_": "max_norm", "clip_grad_value_": "clip_value", "clip_grads_with_norm_": "max_norm"}


class ClippingProbe(Probe):
    def __init__(self, listener: Callable[[list[torch.Tensor], float, bool], None]) -> None:
        """The listener must not raise.

        It is given the parameters, the limit, and whether the norm is taken of only the gradients that this rank holds.
        """
        super().__init__()
        self._listener = listener

    def install(self) -> None:
        for owner in (utils, utils.clip_grad):
            for name in _LIMITS:
                if hasattr(owner, name):
                    self.wrap(owner, name, partial(self._clip, name))
        self.keep(hooks.on_import("torch.distributed.fsdp", self._follow_fsdp))

    def _follow_fsdp(self, module: ModuleType) -> None:
        self.keep(hooks.on_call(module.FullyShardedDataParallel, "clip_grad_norm_", self._clip_across_ranks))

    def _clip_across_ranks(self, model: torch.nn.Module, /, max_norm: float, *args: Any, **kwargs: Any) -> None:
        self._listener(list(model.parameters()), float(max_norm), False)

    def _clip(self, name: str, original: Callable[..., Any], /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        """A hook would not do: `parameters` may be a generator, which can be read only once."""
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        limit = args[0] if args else kwargs.get(_LIMITS[name])
        if limit is not None:
            self._listener(parameters, float(limit), name == "clip_grad_norm_")
        return original(parameters, *args, **kwargs)
