"""Tells of gradients that are about to be clipped."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import utils

from instep.instrument.probe import Probe

_LIMITS = {"clip_grad_norm_": "max_norm", "clip_grad_value_": "clip_value", "clip_grads_with_norm_": "max_norm"}


class ClippingProbe(Probe):
    def __init__(self, listener: Callable[[list[torch.Tensor], float], None]) -> None:
        """The listener is given the parameters and the limit, and must not raise."""
        super().__init__()
        self._listener = listener

    def install(self) -> None:
        for owner in (utils, utils.clip_grad):
            for name, keyword in _LIMITS.items():
                if hasattr(owner, name):
                    self.wrap(owner, name, partial(self._clip, keyword))

    def _clip(self, keyword: str, original: Callable[..., Any], /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        """A hook would not do: `parameters` may be a generator, which can be read only once."""
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        limit = args[0] if args else kwargs.get(keyword)
        if limit is not None:
            self._listener(parameters, float(limit))
        return original(parameters, *args, **kwargs)
