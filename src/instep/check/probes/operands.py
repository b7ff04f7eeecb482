"""The values that a line of the user's code reads. Its names are only looked up, so how they are spelt is no matter."""

import inspect
import re
from collections.abc import Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any

from torch import nn

_OPERAND = re.compile(r"(?<![\w.])(?:[^\W\d]\w*(?:\.\w+)*|\d+(?![\w.]))")  # a dotted name, or an integer


def read_by(text: str, frame: FrameType) -> Iterator[Any]:
    """For each integer and dotted name in a part of the frame's line, its value, as far as it can be looked up."""
    scopes = frame.f_locals, frame.f_globals
    for operand in _OPERAND.findall(text):
        yield int(operand) if operand.isdigit() else look_up(operand, *scopes)


def look_up(dotted: str, *scopes: Mapping[str, Any]) -> Any:
    """It stops at a method or a property, since none of the user's code may run: `x.shape` gives `x`."""
    first, *attributes = dotted.split(".")
    value = next((scope[first] for scope in scopes if first in scope), None)
    for name in attributes:
        tables = [vars(value)[each] for each in ("_parameters", "_modules")] if isinstance(value, nn.Module) else []
        found = next((each[name] for each in tables if name in each), inspect.getattr_static(value, name, None))
        if found is None or (hasattr(type(found), "__get__") and not isinstance(value, ModuleType)):
            break
        value = found
    return value
