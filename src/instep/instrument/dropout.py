"""Makes dropout keep every element, for comparing runs whose masks cannot be the same."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from instep.instrument.probe import Probe

MASK_OPERATORS = frozenset({"bernoulli_", "native_dropout"})  # through which dropout draws, on the CPU and on a GPU
_DROPOUT_POSITION = 4  # among the arguments of scaled_dot_product_attention


def without_mask(name: str, args: Sequence[Any], keep_scale: bool = False) -> Any:
    """The result of an ATen operator that draws a dropout mask, had it kept everything. None for any other call.

    With `keep_scale` elements are still divided by the rate of keeping, so that two rates give different results.
    `native_dropout` always is, since its backward is.
    """
    if name == "bernoulli_" and not isinstance(keep := (*args, 0.5)[1], torch.Tensor):
        return args[0].fill_(1 if keep_scale else keep)  # dropout goes on to divide by `keep`
    if name == "native_dropout" and args[2] is not False and args[1] < 1:
        return args[0] / (1 - args[1]), torch.ones_like(args[0], dtype=torch.bool)
    return None


class NoFusedDropout(Probe):
    """Sets the rate to zero in attention and in RNNs, which on a GPU make their masks inside one kernel."""

    def install(self) -> None:
        self.wrap(functional, "scaled_dot_product_attention", _attend)
        self.wrap(torch.nn.RNNBase, "check_input", _check_input)


def _attend(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if len(args) > _DROPOUT_POSITION:
        return original(*args[:_DROPOUT_POSITION], 0.0, *args[_DROPOUT_POSITION + 1 :], **kwargs)
    return original(*args, **kwargs | {"dropout_p": 0.0})


def _check_input(original: Callable[..., None], module: torch.nn.RNNBase, /, *args: Any, **kwargs: Any) -> None:
    module.dropout = 0.0
    original(module, *args, **kwargs)
