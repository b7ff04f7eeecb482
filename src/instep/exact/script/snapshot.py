"""What some places hold at one moment, to tell whether it has changed and to put it back."""

from argparse import Namespace
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from instep.exact.script.places import MISSING, VariablePath
from instep.library.fingerprint import fingerprint
from instep.library.generators import is_scripts_class
from instep.torch_compat import training as internals

NUMBERS = frozenset([int, float, bool, np.float32, np.float64, np.int32, np.int64])
_CONTAINERS = list, dict, set, deque
_MOST_PARTS = 1024  # containers and tensors in one place; more are data, and not the state of a loop
_MOST_ENTRIES = 1 << 16  # of a longer container only the length is kept
_MOST_BYTES = 1 << 20  # of a larger tensor only the count of writes is kept, so that this takes no memory to speak of
_OF_TORCH = frozenset(vars(nn.Module()))


class VariableSnapshot:
    """Objects of installed libraries are not looked into, since their threads may be using them."""

    def __init__(self, place: VariablePath, left_out: Collection[int] = ()) -> None:
        self.place, self.value = place, place.read()
        self._copies = [(each, _mark(each), _copy(each)) for each in islice(_parts(self.value, left_out), _MOST_PARTS)]

    def has_changed(self) -> bool:
        if not _is_same(self.place.read(), self.value):
            return True
        return any(_mark(part) != mark or not _equals(part, copy) for part, mark, copy in self._copies)

    def digest(self) -> str:
        """Of its numbers and tensors, and equal in any process for equal ones."""
        held = [[self.value], *([each] if _is_array(each) else _entries(each) for _, _, each in self._copies)]
        numbers = [each for entries in held for each in entries if type(each) in NUMBERS]
        return fingerprint(numbers, [each for _, _, each in self._copies if _is_array(each)])

    def restore(self) -> None:
        if self.value is not MISSING and not _is_same(self.place.read(), self.value):
            self.place.write(self.value)
        for part, _, copy in self._copies:
            if _equals(part, copy):
                continue
            if isinstance(part, Tensor):
                with torch.inference_mode(part.is_inference()):
                    part.data.resize_as_(copy).copy_(copy)
            elif isinstance(part, np.ndarray):
                part[...] = copy
            elif isinstance(part, dict):
                for key in part.keys() - copy.keys():
                    del part[key]
                for key, value in copy.items():
                    part[key] = value
            else:
                part.clear()
                (part.update if isinstance(part, set) else part.extend)(copy)


def _parts(value: Any, left_out: Collection[int]) -> Iterator[Any]:
    """Those that can be changed in place, the nearest first."""
    queue, seen = deque([value]), set()
    while queue:
        if id(part := queue.popleft()) in seen or id(part) in left_out:
            continue
        seen.add(id(part))
        kind = type(part)
        if _is_array(part) or issubclass(kind, _CONTAINERS):
            yield part
        if issubclass(kind, nn.Module):
            yield vars(part)
            queue += [*(each for name, each in vars(part).items() if name not in _OF_TORCH), *part.children()]
        elif issubclass(kind, (*_CONTAINERS, tuple)):
            queue += _entries(part) if len(part) <= _MOST_PARTS else ()
        elif kind in (Namespace, SimpleNamespace) or (not issubclass(kind, type) and is_scripts_class(kind)):
            queue.append(getattr(part, "__dict__", None))


def _is_array(value: Any) -> bool:
    if type(value) is Tensor:
        return value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)
    return type(value) is np.ndarray and not value.dtype.hasobject


def _entries(part: Any) -> list[Any]:
    return [] if part is None else list(dict.values(part) if isinstance(part, dict) else part)


def _mark(part: Any) -> object:
    return internals.writes(part) if isinstance(part, Tensor) else part.shape if _is_array(part) else len(part)


def _copy(part: Any) -> Any:
    if _is_array(part):
        return None if part.nbytes > _MOST_BYTES else part.detach().clone() if isinstance(part, Tensor) else part.copy()
    return None if len(part) > _MOST_ENTRIES else dict(dict.items(part)) if isinstance(part, dict) else list(part)


def _equals(part: Any, copy: Any) -> bool:
    if copy is None:
        return True
    if _is_array(part):
        return fingerprint(part) == fingerprint(copy)
    return len(part) == len(copy) and all(map(_is_same, _entries(part), _entries(copy)))


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in NUMBERS and bool(one == other))
