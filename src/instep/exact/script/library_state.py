"""Where an installed library's object or function may keep a count or a running value between its calls."""

import dis
from functools import lru_cache
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn

from instep.exact.script.places import VariablePath
from instep.exact.script.snapshot import NUMBERS
from instep.library import generators
from instep.library.nested import Attribute

_STATE = NUMBERS | {Tensor, np.ndarray, type(None)}


def places_in(place: VariablePath) -> list[VariablePath]:
    """The numbers and tensors that its own code assigns. Anything else may be in use by the library's threads."""
    value = place.value
    if type(value) is MethodType:
        value = value.__self__
        place = VariablePath.of(value, place.label.rpartition(".")[0] or place.label)
    if type(value) is FunctionType:
        found = (
            _of_function(value, place.label) if generators.is_other_library(value.__code__, value.__globals__) else []
        )
    elif issubclass(type(value), nn.Module | type):  # a module is looked into wherever its class is from
        found = []
    else:
        kind: Any = type(value)
        found = [place.part(Attribute(name)) for name in _attributes(kind)]
    return [each for each in found if type(each.value) in _STATE]


def _of_function(function: FunctionType, label: str) -> list[VariablePath]:
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    found = [VariablePath(function.__globals__, name, f"{label}.{name}") for name in _assigned(code, "STORE_GLOBAL")]
    names = [name for name in _assigned(code, "STORE_DEREF") if name in cells]
    return found + [VariablePath(cells[name], name, f"{label}.{name}") for name in names]


@lru_cache(maxsize=1024)
def _attributes(kind: type) -> list[str]:
    """Those that a library's methods assign after the object is made."""
    methods = [each for base in kind.__mro__ for name, each in vars(base).items() if name != "__init__"]
    functions = [each for each in methods if type(each) is FunctionType]
    codes = [each.__code__ for each in functions if generators.is_other_library(each.__code__, each.__globals__)]
    return sorted({name for code in codes for name in _assigned(code, "STORE_ATTR")})


@lru_cache(maxsize=4096)
def _assigned(code: CodeType, instruction: str) -> list[str]:
    return sorted({each.argval for each in dis.get_instructions(code) if each.opname == instruction})
