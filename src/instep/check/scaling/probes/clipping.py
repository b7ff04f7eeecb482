"""Tells of gradients that are about to be clipped."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import utils

from instep.torch_compat import patch

Listener = Callable[[list[torch.Tensor], float], None]

_LIMITS = {"clip_grad_norm_": "max_norm", "clip_grad_value_": "clip_value", "clip_grads_with_norm_": "max_norm"}


def listen(listener: Listener) -> None:
    """The listener is given the parameters and the limit, and must not raise."""
    for owner in (utils, utils.clip_grad):
        for name, keyword in _LIMITS.items():
            if hasattr(owner, name):
                patch.wrap(owner, name, partial(_clip, listener, keyword))


def _clip(
    listener: Listener, keyword: str, original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any
) -> Any:
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    limit = args[0] if args else kwargs.get(keyword)
    if limit is not None:
        listener(parameters, float(limit))
    return original(parameters, *args, **kwargs)
