"""Finds what a script holds, from its variables: through containers, its own objects, and the frameworks' trainers."""

import ctypes
import pickle
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from types import FrameType, FunctionType, GeneratorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from instep.check.probes import contents
from instep.check.resume import events
from instep.instrument import models, tensors, user_code
from instep.library import generator_state
from instep.torch_compat import modules

_MOST_VALUES = 3_000  # that are looked at in one step
_MOST_DEPTH = 6
_MOST_ITEMS = 64  # a longer container is one value, and is known by its length and this many items
_MOST_ELEMENTS = 65_536  # a larger array is data
_PLAIN = bool, int, float, str, type(None), np.generic
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
_TRAINERS = "lightning", "pytorch_lightning", "transformers.trainer"  # they hold the user's callbacks
_MODULES_OWN = frozenset(vars(nn.Module()))


class Slot(NamedTuple):
    variable: events.ScriptVariable
    value: Any
    assign: Callable[[Any], object] | None  # None for what is a library's own business


class Search:
    """What is reachable from the user's frames right now. Each object has the shortest name that leads to it."""

    def __init__(self, model: nn.Module | None) -> None:
        self.modules: list[Slot] = []
        self.containers: list[Slot] = []  # of tensors
        self.optimizers: list[Optimizer] = []
        self._values: dict[str, Slot] = {}
        self._seen: set[int] = set()
        frames = [*user_code.user_frames(inherited=False)][::-1]
        self._walk([slot for frame in frames for slot in _locals(frame)])
        self._walk([slot for frame in frames for slot in _globals(frame)])
        self._walk([Slot(events.ScriptVariable("the model", "", "", ""), model, None)])

    def variables(self) -> dict[str, events.ScriptVariable]:
        return {key: _described(slot) for key, slot in self._values.items()}

    def keep(self, path: Path) -> None:
        kept = {}
        for key, slot in self._values.items():
            with suppress(Exception):  # what cannot be pickled cannot be put back
                is_generator = isinstance(slot.value, _GENERATORS)
                kept[key] = pickle.dumps(generator_state.get_state(slot.value) if is_generator else slot.value)
        path.write_bytes(pickle.dumps(kept))

    def put_back(self, path: Path, names: frozenset[str]) -> None:
        kept = pickle.loads(path.read_bytes()) if path.exists() else {}
        for key in names & kept.keys() & self._values.keys():
            with suppress(Exception):  # the run then still differs
                _put_back(self._values[key], pickle.loads(kept[key]))

    def _walk(self, slots: list[Slot]) -> None:
        pending = deque((slot, 0) for slot in slots)
        for _ in range(_MOST_VALUES):
            if not pending:
                break
            slot, depth = pending.popleft()
            if not isinstance(slot.value, _PLAIN):
                if id(slot.value) in self._seen:
                    continue
                self._seen.add(id(slot.value))
            if isinstance(slot.value, nn.Module):
                self.modules.append(slot)
            elif isinstance(slot.value, Optimizer):
                self.optimizers.append(slot.value)
            elif _holds_tensors(slot.value):
                self.containers.append(slot)
            if _is_value(slot.value):
                if slot.assign:
                    self._values.setdefault(f"{slot.variable.scope}:{slot.variable.name}", slot)
            elif depth < _MOST_DEPTH:
                kept = (each for each in _children(slot) if each.assign or not isinstance(each.value, _PLAIN))
                pending += ((child, depth + 1) for child in kept)


def items_of(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(container.items()) if isinstance(container, dict) else enumerate(container)


def _locals(frame: FrameType, prefix: str = "") -> Iterator[Slot]:
    code = frame.f_code
    scope = "" if frame.f_locals is frame.f_globals else code.co_name
    for name, value in sorted(frame.f_locals.items()):
        if not name.startswith(("__", ".")):
            variable = events.ScriptVariable(prefix + name, code.co_filename, scope, name)
            yield Slot(variable, value, partial(_assign_local, frame, name))


def _globals(frame: FrameType) -> Iterator[Slot]:
    for name, value in sorted(frame.f_globals.items()):
        if not name.startswith("__") and not isinstance(value, type | ModuleType):
            variable = events.ScriptVariable(name, frame.f_code.co_filename, "", name)
            yield Slot(variable, value, partial(frame.f_globals.__setitem__, name))


def _assign_local(frame: FrameType, name: str, value: Any) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _children(slot: Slot) -> Iterator[Slot]:
    owner, parent = slot.value, slot.variable
    if isinstance(owner, dict | list | tuple):
        for key, value in islice(items_of(owner), _MOST_ITEMS):
            if isinstance(key, str | int):
                name = f"{parent.name}[{key!r}]"
                assign = partial(owner.__setitem__, key) if slot.assign and not isinstance(owner, tuple) else None
                yield Slot(events.ScriptVariable(name, parent.file, parent.scope, parent.identifier), value, assign)
    elif isinstance(owner, GeneratorType) and (frame := owner.gi_frame):
        yield from _locals(frame, f"{parent.name}.") if user_code.is_user_file(frame.f_code.co_filename) else ()
    elif isinstance(owner, FunctionType):
        yield from _cells(owner, parent.name)
    elif isinstance(owner, nn.Module):
        for path, module in models.modules_of(owner, f"{parent.name}."):
            yield from _attributes(module, path, parent) if _file_of(module) else ()
    elif not isinstance(owner, type | ModuleType) and (_file_of(owner) or _may_hold_state(owner)):
        yield from _attributes(owner, f"{parent.name}.", parent)


def _cells(function: FunctionType, name: str) -> Iterator[Slot]:
    code = function.__code__
    for free, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            if user_code.is_user_file(code.co_filename):
                variable = events.ScriptVariable(f"{name}.{free}", code.co_filename, "", free)
                yield Slot(variable, cell.cell_contents, partial(setattr, cell, "cell_contents"))


def _attributes(owner: Any, prefix: str, parent: events.ScriptVariable) -> Iterator[Slot]:
    file, fields = _file_of(owner), getattr(owner, "__dict__", {})
    is_users = bool(file) or isinstance(owner, Namespace | SimpleNamespace)
    if isinstance(owner, nn.Module):
        buffers = modules.own_buffers(owner)
        fields = {name: value for name, value in fields.items() if name not in _MODULES_OWN} | buffers
    for name, value in list(fields.items()):
        variable = events.ScriptVariable(f"{prefix}{name}", file or parent.file, type(owner).__name__, name)
        yield Slot(variable, value, partial(setattr, owner, name) if is_users else None)


def _file_of(value: object) -> str:
    """Where the user wrote its class; empty for a library's."""
    for each in type(value).__mro__:
        file = getattr(sys.modules.get(each.__module__), "__dict__", {}).get("__file__")
        if file and user_code.is_user_file(file):
            return file
    return ""


def _may_hold_state(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, Optimizer):
        return False
    is_holder = issubclass(kind, Namespace | SimpleNamespace | DataLoader) or kind.__module__.startswith(_TRAINERS)
    return is_holder or (hasattr(kind, "state_dict") and not kind.__module__.startswith("instep."))


def _holds_tensors(value: Any) -> bool:
    is_filled = isinstance(value, dict | list | tuple) and len(value) > 0
    return is_filled and isinstance(next(items_of(value))[1], torch.Tensor)


def _is_value(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        is_plain = type(value) is torch.Tensor and tensors.is_dense(value)
        return is_plain and not value.requires_grad and value.numel() <= _MOST_ELEMENTS
    if isinstance(value, np.ndarray):
        return value.size <= _MOST_ELEMENTS and value.dtype.kind != "O"
    if isinstance(value, list | tuple | deque | set):
        return all(map(_is_value, islice(value, _MOST_ITEMS)))
    return isinstance(value, (*_PLAIN, *_GENERATORS)) and not isinstance(value, random.SystemRandom)


def _described(slot: Slot) -> events.ScriptVariable:
    value, variable = slot.value, slot.variable
    if isinstance(value, torch.Tensor | np.generic) and value.ndim == 0:
        value = value.item()
    if type(value) is float or (type(value) is int and value.bit_length() < 64):
        return events.ScriptVariable(variable.name, variable.file, variable.scope, variable.identifier, 0, value)
    return events.ScriptVariable(variable.name, variable.file, variable.scope, variable.identifier, _digest(value))


def _digest(value: Any) -> int:
    if isinstance(value, _GENERATORS):
        return generator_state.digest(value)
    if isinstance(value, list | tuple | deque | set):
        return contents.digest_of([len(value), *map(_digest, islice(value, _MOST_ITEMS))])
    return contents.digest_of(value)


def _put_back(slot: Slot, kept: Any) -> None:
    """In place where that can be done, since other variables may hold the same object."""
    value = slot.value
    if isinstance(value, _GENERATORS):
        generator_state.set_state(value, kept)
    elif isinstance(value, list) and isinstance(kept, list):
        value[:] = kept
    elif isinstance(value, torch.Tensor) and isinstance(kept, torch.Tensor) and value.shape == kept.shape:
        value.data.copy_(kept)
    elif slot.assign:
        slot.assign(kept)
