"""Lets the tokenizer's ids index a vocabulary that was scaled down. Logits for a whole one outweigh all else.

Only an index that would have raised an error is changed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from instep.check.scale_down.sizes import VOCABULARY
from instep.instrument.probe import Probe

_IGNORED = -100  # torch's default `ignore_index`
_SHARED = VOCABULARY // 2  # the upper half takes the larger ids, so none becomes a special token with a small id
_MOST_ADDED = 64  # rows that a model may add to its vocabulary, as for image tokens


def mapped(ids: Any, rows: int) -> Any:
    """For a table with so many rows."""
    if ids is None or not VOCABULARY <= rows <= VOCABULARY + _MOST_ADDED:
        return ids
    if isinstance(ids, torch.Tensor):
        return torch.where(ids < rows, ids, ids % _SHARED + _SHARED)
    return ids if ids < rows else ids % _SHARED + _SHARED


class PaddingIndexProbe(Probe):
    """This is installed before any `zero.Init`, which puts back the constructors that it found."""

    def install(self) -> None:
        self.wrap(nn.Embedding, "__init__", _make_embedding)


class TokenIdProbe(Probe):
    def install(self) -> None:
        self.wrap(functional, "embedding", _embedding)
        for name in ("cross_entropy", "nll_loss"):
            self.wrap(functional, name, _loss)
        for owner in (torch, torch.Tensor):
            for name in ("gather", "scatter"):
                self.wrap(owner, name, _indexed)
        for name in ("scatter_", "scatter_add_"):
            self.wrap(torch.Tensor, name, _indexed)


def _make_embedding(
    original: Callable[..., None],
    module: nn.Embedding,
    num_embeddings: int,
    embedding_dim: int,
    padding_idx: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(module, num_embeddings, embedding_dim, mapped(padding_idx, num_embeddings), *args, **kwargs)


def _embedding(original: Callable[..., Any], input: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
    return original(mapped(input, len(weight)), weight, *args, **kwargs)


def _loss(original: Callable[..., Any], input: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    if input.ndim and not target.is_floating_point():
        classes = input.shape[min(input.ndim - 1, 1)]
        ignored = args[2] if len(args) > 2 else kwargs.get("ignore_index", _IGNORED)
        ids = mapped(target, classes)
        target = ids if ids is target or ignored < classes else torch.where(target == ignored, target, ids)
    return original(input, target, *args, **kwargs)


def _indexed(original: Callable[..., Any], input: Any, dim: int, index: Any, *args: Any, **kwargs: Any) -> Any:
    return original(input, dim, mapped(index, input.shape[dim] if input.ndim else 0), *args, **kwargs)
