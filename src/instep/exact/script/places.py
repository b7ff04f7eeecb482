"""The script's variables, attributes and items, which are read and set here without running any code of its own."""

import ctypes
import inspect
import sys
from collections.abc import Hashable
from contextlib import suppress
from types import CellType, FrameType, MemberDescriptorType
from typing import Any

from torch import nn

from instep.library.generators import local_variables
from instep.library.nested import Attribute
from instep.torch_compat.modules import registered

MISSING: Any = object()


class VariablePath:
    """`holder` is a frame, a cell or a namespace; or another place, whose value has `key` as an attribute or item."""

    def __init__(self, holder: "VariablePath | FrameType | CellType | dict[str, Any]", key: Any, label: str) -> None:
        self.holder, self.key, self.label = holder, key, label
        self.value = self.read()  # as it was found
        self.identity: Hashable = key  # a variable is the same in its frame and in the closures that hold it
        if isinstance(holder, VariablePath | dict):
            self.identity = id(holder.value if isinstance(holder, VariablePath) else holder), key

    @classmethod
    def of(cls, value: object, label: str) -> "VariablePath":
        """For an object that no variable need hold."""
        return cls({label: value}, label, label)

    def part(self, key: Any) -> "VariablePath":
        return VariablePath(
            self, key, f"{self.label}.{key}" if isinstance(key, Attribute) else f"{self.label}[{key!r}]"
        )

    def read(self) -> Any:
        holder = self.holder
        if isinstance(holder, FrameType):
            return local_variables(holder).get(self.key, MISSING)
        if isinstance(holder, CellType):
            with suppress(ValueError):
                return holder.cell_contents
            return MISSING
        owner = holder.read() if isinstance(holder, VariablePath) else holder
        if isinstance(self.key, Attribute):
            return _attribute(owner, str(self.key))
        with suppress(LookupError, TypeError):
            kind: Any = next((each for each in (dict, list, tuple) if issubclass(type(owner), each)), dict)
            return dict.get(owner, self.key, MISSING) if kind is dict else kind.__getitem__(owner, self.key)
        return MISSING

    def write(self, value: object) -> None:
        holder = self.holder
        if isinstance(holder, FrameType):
            holder.f_locals[self.key] = value
            if sys.version_info < (3, 13):  # there it is a copy
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(holder), 0)
        elif isinstance(holder, CellType):
            holder.cell_contents = value
        else:
            owner = holder.read() if isinstance(holder, VariablePath) else holder
            with suppress(AttributeError, LookupError, TypeError):
                if isinstance(self.key, Attribute):
                    setattr(owner, str(self.key), value)
                else:
                    owner[self.key] = value


def _attribute(owner: Any, name: str) -> Any:
    if issubclass(type(owner), nn.Module) and (found := registered(owner, name)) is not None:
        return found
    if owner is sys.modules["instep"]:  # its names load on first use
        return getattr(owner, name, MISSING)
    found = inspect.getattr_static(owner, name, MISSING)
    if type(found) is MemberDescriptorType:  # a slot
        with suppress(AttributeError, TypeError):
            return found.__get__(owner)
        return MISSING
    return dict.get(owner, name, MISSING) if found is MISSING and issubclass(type(owner), dict) else found
