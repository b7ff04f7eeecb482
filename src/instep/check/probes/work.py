"""Counts what the forward passes compute, so that how much of a job runs does not depend on the machine's speed.

The unit is one multiply-add of a matrix product. What is not counted, such as loading data, is left to a time limit.
"""

from collections.abc import Callable
from typing import Any

import torch

from instep.check.probes import position

_CALL = 250_000  # any call of torch from Python takes as long as this many
_ELEMENT = 100  # a product's result is written, and then normalized and activated
_WITH_BACKWARD = 3  # backward computes two products for each one of the forward pass


def _matrix_product(output: torch.Tensor, first: torch.Tensor, *_: Any) -> int:
    return output.numel() * (first.shape[-1] + _ELEMENT)


def _convolution(output: torch.Tensor, _: torch.Tensor, weight: torch.Tensor, *__: Any) -> int:
    return output.numel() * (weight.shape[1:].numel() + _ELEMENT)


def _attention(output: torch.Tensor, query: torch.Tensor, key: torch.Tensor, *_: Any) -> int:
    return 2 * output.numel() * key.shape[-2]


def _multi_head_attention(output: torch.Tensor, query: torch.Tensor, key: torch.Tensor, *_: Any) -> int:
    """Four projections, and the attention itself."""
    return query.numel() * (4 * (query.shape[-1] + _ELEMENT) + 2 * len(key))


_FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("linear", "matmul", "__matmul__", "mm", "bmm"), _matrix_product),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    "scaled_dot_product_attention": _attention,
    "multi_head_attention_forward": _multi_head_attention,
}


class WorkCounter:
    def __init__(self) -> None:
        self.total = 0

    def count(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        """Call this after each call of torch."""
        if position.thread.depth:
            work = _CALL + (_multiply_adds(name, args, result) if name in _FORMULAS else 0)
            self.total += work * _WITH_BACKWARD if torch.is_grad_enabled() else work


def _multiply_adds(name: str, args: tuple[Any, ...], result: Any) -> int:
    try:
        return int(_FORMULAS[name](result, *args))
    except Exception:  # its tensors were given by keyword, or have no plain shape
        return 0
