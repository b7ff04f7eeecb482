"""Walks nested containers of tensors: batches, a module's arguments and outputs, state dicts.

What counts as a container is chosen by an `Expand` function, which gives a value's children, or None for a leaf.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch

Path = tuple[Any, ...]  # of keys, indices and `Attribute`s
Children = Iterable[tuple[Any, Any]]
Expand = Callable[[Any], Children | None]

MAX_DEPTH = 6  # more than any batch or state dict has; what lies deeper is a graph of other objects

_ATOMS = frozenset({torch.Tensor, torch.nn.Parameter, np.ndarray, int, float, bool, str, bytes, type(None)})


class Attribute(str):
    """A step of a path that is an attribute's name, and not a key."""


def children(value: Any) -> Children | None:
    """Of mappings, lists, tuples and dataclasses."""
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(Attribute(each.name), getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    return None


def sorted_children(value: Any) -> Children | None:
    """As `children`, in an order that is the same in every process. Libraries fill dictionaries in set order."""
    if isinstance(value, Mapping):
        return [(key, value[key]) for key in sorted(value, key=str)]
    return children(value)


def batch_children(value: Any) -> Children | None:
    """As `sorted_children`, and of any other object the attributes that are arrays or mappings, as a graph's are."""
    if isinstance(value, torch.Tensor | str | bytes | int | float) or hasattr(type(value), "__array_interface__"):
        return None
    if (found := sorted_children(value)) is not None:
        return found
    attributes = getattr(value, "__dict__", {}).items()
    return [(Attribute(name), x) for name, x in attributes if isinstance(x, torch.Tensor | np.ndarray | Mapping)]


def object_children(value: Any) -> Children | None:
    """As `children`, and all attributes of an object that only holds data, such as a distribution or a cache."""
    if isinstance(value, Mapping | list | tuple):
        return children(value)
    if isinstance(value, torch.Tensor | np.ndarray | ModuleType | Enum) or callable(value):
        return None
    if (found := children(value)) is not None:
        return found
    if getattr(value, "__dict__", None) and type(value).__module__.partition(".")[0] not in ("_io", "threading"):
        return [(Attribute(name), each) for name, each in vars(value).items()]
    return None


def walk(value: Any, expand: Expand = sorted_children, max_depth: int | None = MAX_DEPTH) -> Iterator[tuple[Path, Any]]:
    """Each leaf with its path. A container at `max_depth` is left out, and so is one that contains itself."""
    found = None if type(value) in _ATOMS else expand(value)
    if found is None:
        yield (), value
        return
    stack: list[tuple[Path, Any, Iterator[tuple[Any, Any]]]] = [((), value, iter(found))]
    while stack:
        path, _, rest = stack[-1]
        for key, child in rest:
            if type(child) in _ATOMS or (found := expand(child)) is None:
                yield (*path, key), child
            elif len(stack) != max_depth and not any(child is outer for _, outer, _ in stack):
                stack.append(((*path, key), child, iter(found)))
                break
        else:
            stack.pop()


def leaves(value: Any, expand: Expand = sorted_children) -> Iterator[Any]:
    return (leaf for _, leaf in walk(value, expand))


def tensors(value: Any, expand: Expand = sorted_children) -> list[torch.Tensor]:
    return [leaf for _, leaf in walk(value, expand) if isinstance(leaf, torch.Tensor)]


def map_leaves(convert: Callable[[Path, Any], Any], value: Any, expand: Expand = children) -> Any:
    """Copies of the containers, of the same types, around `convert(path, leaf)`.

    A leaf that is there twice is converted once, so this is for tensors and not for numbers.
    """
    converted: dict[int, Any] = {}
    for path, leaf in walk(value, expand, max_depth=None):
        if id(leaf) not in converted:
            converted[id(leaf)] = convert(path, leaf)
    return copy.deepcopy(value, converted)


def subscripts(path: Path) -> str:
    """As Python would write it, such as `['image'][0].data`."""
    return "".join(f".{step}" if isinstance(step, Attribute) else f"[{step!r}]" for step in path)
