"""Finds the tensors, arrays and numbers in what a job saves or keeps, each with the path that leads to it."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from instep.instrument import user_code
from instep.library import nested
from instep.torch_compat import modules

_MOST_IN_A_VARIABLE = 1 << 15  # more items than any model has tensors; the rest of a data set is not visited


def named(value: Any) -> Iterator[tuple[str, Any]]:
    """Numbers are taken only under a key, since a list of them may be a data set."""
    for path, leaf in nested.walk(value, _saved_items):
        is_named_number = isinstance(leaf, int | float) and bool(path) and isinstance(path[-1], str)
        if is_named_number or isinstance(leaf, torch.Tensor | np.ndarray):
            yield _joined(path), leaf


def in_variable(name: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any, bool]]:
    """Each tensor or array that is not yet `seen`, and whether it is a module's. No iterator of the job runs."""
    queue: list[tuple[tuple[str, ...], Any, bool]] = [((name,), value, False)]
    for path, each, in_module in queue:
        if id(each) in seen:
            continue
        seen.add(id(each))
        if issubclass(type(each), torch.Tensor | np.ndarray):
            yield _joined(path), each, in_module
        elif len(path) < nested.MAX_DEPTH:
            items = islice(_kept_items(each), max(_MOST_IN_A_VARIABLE - len(queue), 0))
            queue += [((*path, str(key)), item, issubclass(type(each), nn.Module)) for key, item in items]


def shape_of(value: Any) -> tuple[int, ...] | None:
    """None for a number, and for a tensor that is nested or not yet materialised."""
    try:
        return tuple(value.shape) if isinstance(value, torch.Tensor | np.ndarray) else None
    except RuntimeError:
        return None


def _saved_items(value: Any) -> nested.Children | None:
    if isinstance(value, nn.Module):
        return modules.persistent_state(value)
    if type(value).__name__ == "ExportedProgram":  # its module is not imported with torch in every version
        return value.state_dict.items()
    return nested.children(value) if isinstance(value, Mapping | list | tuple) else None


def _kept_items(value: Any) -> Iterable[tuple[object, Any]]:
    kind = type(value)
    if issubclass(kind, nn.Module):
        return modules.persistent_state(value) if vars(value) else ()
    if issubclass(kind, dict):
        return list(islice(dict.items(value), _MOST_IN_A_VARIABLE))
    if kind is list or kind is tuple:
        return enumerate(value)
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_users = kind.__module__ == "__main__" or (file and user_code.is_user_file(file))
    return list(vars(value).items()) if is_users and kind.__dictoffset__ else ()


def _joined(path: nested.Path) -> str:
    return ascii(".".join(map(str, path)))[1:-1]
