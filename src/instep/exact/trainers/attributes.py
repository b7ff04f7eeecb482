"""What a script's objects hold in Python attributes, noted before a micro-batch and compared after it."""

from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import lru_cache
from itertools import repeat
from operator import is_
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from instep.library import generators
from instep.library.fingerprint import fingerprint
from instep.torch_compat import training as internals

Path = tuple[Any, ...]  # attribute names and keys, from the owner on

_DEPTH = 4  # as in `self.tracker.values["train"]["loss"]`
_WIDTH = 256  # a longer dict or list is a table, of which only the length is noted
_HASHED_ELEMENTS = 1 << 16  # of an array that counts no writes, such as a confusion matrix
_SCALARS = frozenset([int, float, bool, str, bytes, type(None)])
OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_NOT_SEARCHED = generators.TRAINERS | {"torch", "torchmetrics", "instep", "logging", "threading"}
_ABSENT = object()


class AttributeVersion(NamedTuple):
    table: dict[Any, Any]  # which holds it, under the path's last name
    value: Any
    contents: Any = None  # differs once the value has been changed in place


class AttributeSnapshot:
    """This searches objects of the script's own classes. With `models`, it also searches those, and libraries'."""

    def __init__(self, owner: object, skipped: Collection[str], models: Collection[tuple[str, nn.Module]] = ()) -> None:
        """`skipped` names the owner's attributes that are the framework's own."""
        self.marks: dict[Path, AttributeVersion] = {}
        self._enters: Callable[[type], bool] = _is_searched if models else _is_scripts
        self._seen = {id(owner)}
        self._tables: list[tuple[dict[Any, Any], int, dict[Any, Any]]] = []  # each with its length and its entries
        self._objects: list[tuple[Any, dict[Any, Any]]] = [(owner, vars(owner))]
        self._visit((), vars(owner), _DEPTH, skipped)
        for name, module in models:
            self._visit((name,) * bool(name), dict(module.named_buffers(recurse=False)), 0)
            if module is not owner:
                self._visit((name,), vars(module), _DEPTH, OF_EVERY_MODULE)
        self._mutable = [each for each in self.marks.values() if each.contents is not None]

    def is_current(self) -> bool:
        """Whether a new one would be the same, which this tells much sooner. Not for one with `models`."""
        for table, length, entries in self._tables:
            if len(table) != length or not all(map(is_, map(table.get, entries, repeat(_ABSENT)), entries.values())):
                return False
        return all(vars(each) is table for each, table in self._objects) and all(
            _contents(each.value) == each.contents for each in self._mutable
        )

    def _visit(self, path: Path, table: dict[Any, Any], depth: int, skipped: Collection[str] = ()) -> None:
        entries = {key: value for key, value in table.items() if key not in skipped}
        self._tables.append((table, len(table), entries))
        for key, value in entries.items():
            kind: Any = type(value)
            if kind in _SCALARS:
                self.marks[*path, key] = AttributeVersion(table, value)
            elif issubclass(kind, dict) and depth and len(value) <= _WIDTH:
                self._visit((*path, key), value, depth - 1)
            else:
                self.marks[*path, key] = AttributeVersion(table, value, _contents(value))
                if depth and self._enters(kind) and id(value) not in self._seen and hasattr(value, "__dict__"):
                    self._seen.add(id(value))
                    self._objects.append((value, vars(value)))
                    self._visit((*path, key), vars(value), depth - 1)

    def compare(self, later: "AttributeSnapshot") -> tuple[dict[Path, list[Any]], list[Path]]:
        """What was appended to lists, and what changed in any other way."""
        appended, changed = {}, [path for path in self.marks if path not in later.marks]
        for path, mark in later.marks.items():
            old = self.marks.get(path)
            if old is None:
                if type(mark.value) is list:
                    appended[path] = mark.value.copy()
                else:
                    changed.append(path)
            elif old.value is not mark.value:
                if type(mark.value) not in _SCALARS or type(old.value) not in _SCALARS or old.value != mark.value:
                    changed.append(path)
            elif old.contents != mark.contents:
                if type(mark.value) is list and _has_grown(mark.value, *old.contents):
                    appended[path] = mark.value[old.contents[0] :]
                else:
                    changed.append(path)
        return appended, changed

    def take_back(self, later: "AttributeSnapshot", path: Path) -> None:
        """What was appended to a list."""
        mark = later.marks[path]
        if old := self.marks.get(path):
            del mark.value[old.contents[0] :]
        else:
            del mark.table[path[-1]]

    def restore(self, later: "AttributeSnapshot", path: Path) -> bool:
        """Undo an assignment. False for a change in place, which cannot be undone."""
        old, new = self.marks.get(path), later.marks.get(path)
        if old is None:
            later.marks[path].table.pop(path[-1], None)
        elif new and new.value is old.value:
            return False
        else:
            old.table[path[-1]] = old.value
        return True

    def digest(self, path: Path) -> str:
        with suppress(TypeError, KeyError):  # of an unknown type, or deleted
            value = self.marks[path].value
            return fingerprint(list(value) if type(value) is deque else value)
        return ""


def list_at(owner: object, path: Path) -> list[Any]:
    """It is made if it is not there."""
    holder: Any = owner
    for depth, key in enumerate(path, 1):
        table = holder if isinstance(holder, dict) else vars(holder)
        if (holder := table.get(key, _ABSENT)) is _ABSENT:
            empty: Any = [] if depth == len(path) else {}
            holder = table[key] if getattr(table, "default_factory", None) else table.setdefault(key, empty)
    return holder


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _contents(value: Any) -> Any:
    kind = type(value)
    if kind is list or kind is deque:
        return len(value), _identities(value, len(value))
    if issubclass(kind, dict | set):
        return len(value)
    if issubclass(kind, Tensor) and not value.is_inference():
        return internals.writes(value)
    if issubclass(kind, Tensor | np.ndarray) and np.prod(value.shape) <= _HASHED_ELEMENTS:
        with suppress(TypeError):
            return fingerprint(value)
    return None


def _identities(items: Any, length: int) -> list[Any]:
    """Of the first `length` items; of a long list, only the last of those."""
    chosen = list(items)[:length] if length <= _WIDTH else [items[length - 1]]
    return [repr(each) if type(each) in _SCALARS else id(each) for each in chosen]


def _has_grown(items: list[Any], length: int, identities: list[Any]) -> bool:
    return len(items) > length and _identities(items, length) == identities


@lru_cache(maxsize=4096)
def _is_searched(kind: type) -> bool:
    if issubclass(kind, type | ModuleType | FunctionType | MethodType | Tensor | nn.Module):
        return False
    return not any(each.__module__.partition(".")[0] in _NOT_SEARCHED for each in kind.__mro__)


@lru_cache(maxsize=4096)
def _is_scripts(kind: type) -> bool:
    return _is_searched(kind) and generators.is_scripts_class(kind)
