"""Nested inputs and outputs."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch


def leaves(value: Any, path: str = "", within: frozenset[int] = frozenset()) -> Iterator[tuple[str, Any]]:
    """What containers, dataclasses and plain objects hold, each with the subscripts that lead to it."""
    if id(value) in within:
        return
    if (members := _members(value)) is None:
        yield path, value
        return
    for step, member in members:
        yield from leaves(member, path + step, within | {id(value)})


def copied(value: Any, convert: Callable[[str, Any], Any]) -> Any:
    """The same containers around `convert(path, leaf)`. A leaf that is there twice is converted once."""
    memo: dict[int, Any] = {}
    for path, leaf in leaves(value):
        if id(leaf) not in memo:
            memo[id(leaf)] = convert(path, leaf)
    return copy.deepcopy(value, memo)


def _members(value: Any) -> list[tuple[str, Any]] | None:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", member) for key, member in value.items()]
    if isinstance(value, list | tuple):
        return [(f"[{index}]", member) for index, member in enumerate(value)]
    if isinstance(value, torch.Tensor | np.ndarray | ModuleType | Enum) or callable(value):
        return None
    if is_dataclass(value):
        return [(f".{each.name}", getattr(value, each.name)) for each in fields(value)]
    if getattr(value, "__dict__", None) and type(value).__module__.partition(".")[0] not in ("_io", "threading"):
        return [(f".{name}", member) for name, member in vars(value).items()]
    return None
