"""Finding the generators that a script made itself, which no global seed reaches."""

import random
import sys
import sysconfig
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from inspect import CO_OPTIMIZED
from itertools import chain
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, get_args

import numpy as np
import torch

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
Named = Mapping[str, Generator]  # by the path to each, which is the same in every process
Parts = Iterable[tuple[object, object]]

_KINDS = frozenset(get_args(Generator))
_DEPTH = 8
_WIDTH = 64  # a longer list holds samples, not transforms
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_CONTAINERS = frozenset([list, tuple, dict, OrderedDict])
_BARREN = frozenset([int, float, bool, str, bytes, type(None), set, np.ndarray, torch.Tensor, torch.nn.Parameter])


def held_by(*owners: object) -> Named:
    """Those that these objects keep in their attributes, at any modest depth."""
    return _search(enumerate(owners), through_code=False)


def used_by(*owners: object) -> Named:
    """Also those in the closures and globals that the script's functions and methods name."""
    return _search(enumerate(owners), through_code=True)


class Callers:
    """Those that the script's running functions can name, outside its modules.

    A search is repeated after `forget`, and when a variable holds another generator, as one made for each step does.
    """

    def __init__(self) -> None:
        self._functions: dict[int, _Function] = {}

    def forget(self) -> None:
        for function in self._functions.values():
            function.direct = None

    def used_at(self, frame: FrameType | None) -> Named:
        paths: dict[int, tuple[str, Generator]] = {}
        while frame:
            code = frame.f_code
            if not (function := self._functions.get(id(code))):
                function = self._functions[id(code)] = _Function(code, _is_scripts(code, frame.f_globals))
            if function.is_scripts:
                for path, generator in function.used_at(frame):
                    paths.setdefault(id(generator), (path, generator))
            frame = frame.f_back
        return dict(paths.values())


@dataclass
class _Function:
    code: CodeType  # held, so that no other takes its id
    is_scripts: bool
    first_names: frozenset[str] | None = None
    direct: list[Generator] | None = None  # in its variables at the last search
    found: Iterable[tuple[str, Generator]] = ()

    def used_at(self, frame: FrameType) -> Iterable[tuple[str, Generator]]:
        local = _locals(frame)
        variables = chain(local.values(), map(frame.f_globals.get, self.code.co_names))
        direct: list[Any] = [value for value in variables if type(value) in _KINDS]
        if direct != self.direct:
            names = dict(_globals(self.code, frame.f_globals)) | local
            if self.first_names is None:
                self.first_names = frozenset(name for name, value in names.items() if value is not None)
            # What earlier steps left in variables comes last: a resumed run lacks it, and must find the same paths.
            early, late = sorted(names.keys() & self.first_names), sorted(names.keys() - self.first_names)
            self.direct, self.found = direct, [*self._search(names, early).items(), *self._search(names, late).items()]
        return self.found

    def _search(self, values: dict[str, Any], names: list[str]) -> Named:
        roots = [(f"{self.code.co_qualname}.{name}", values[name]) for name in names]
        return _search(roots, through_code=True, skipped=(torch.nn.Module, torch.optim.Optimizer))


def _locals(frame: FrameType) -> dict[str, Any]:
    if not frame.f_code.co_flags & CO_OPTIMIZED:
        return {}
    snapshot = frame.f_locals
    values = dict(snapshot)
    # Before Python 3.13 the frame keeps this snapshot, and so the last step's tensors. The script may hold it too.
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3:
        snapshot.clear()
    return values


def borrowed(generators: Named) -> AbstractContextManager[None]:
    """Whatever is drawn from them inside, the script finds them as it left them."""
    return _restoring(generators) if generators else nullcontext()


@contextmanager
def _restoring(generators: Named) -> Iterator[None]:
    states = [(generator, _state(generator)) for generator in generators.values()]
    try:
        yield
    finally:
        for generator, state in states:
            _set_state(generator, state)


def _state(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _search(roots: Parts, through_code: bool, skipped: tuple[type, ...] = ()) -> Named:
    found: dict[str, Generator] = {}
    # The global generators are seeded anyway. Holding what was seen keeps its id from being used again.
    seen = {id(each): each for each in (torch.default_generator, np.random.mtrand._rand, random.seed.__self__)}  # type: ignore[attr-defined]
    level: list[tuple[str, Parts]] = [("", roots)]
    for _ in range(_DEPTH):
        deeper = []
        for path, parts in level:
            for name, part in parts:
                kind = type(part)  # not isinstance, which asks lazy proxies for their class
                if kind in _BARREN or (kind in _CONTAINERS and not part):
                    continue
                if id(part) in seen or issubclass(kind, (*skipped, ModuleType, random.SystemRandom)):
                    continue
                seen[id(part)] = part
                if issubclass(kind, Generator):
                    found[f"{path}.{name}"] = part  # type: ignore[assignment]
                elif inside := [*_data(part), *(_code(part) if through_code else ())]:
                    deeper.append((f"{path}.{name}", inside))
        level = deeper  # type: ignore[assignment]
    return found


def _data(owner: Any) -> Parts:
    kind = type(owner)
    if kind in (list, tuple, dict):
        return () if len(owner) > _WIDTH else _entries(owner) if kind is dict else enumerate(owner)
    if kind is partial:
        return [("func", owner.func), ("args", owner.args), ("keywords", owner.keywords)]
    if kind is MethodType:
        return [("self", owner.__self__), ("func", owner.__func__)]
    if issubclass(kind, torch.Tensor | type) or str(kind.__module__).startswith("instep."):
        return ()
    parts = list(_entries(owner)) if issubclass(kind, dict) and dict.__len__(owner) <= _WIDTH else []
    with suppress(AttributeError):
        parts += object.__getattribute__(owner, "__dict__").items()
    return parts


def _entries(table: dict[Any, Any]) -> Parts:
    # The text of other keys may hold an address.
    return [(key if type(key) is str else index, value) for index, (key, value) in enumerate(dict.items(table))]


def _code(owner: Any) -> Iterator[tuple[object, object]]:
    kind = type(owner)
    if issubclass(kind, type):
        for name, member in vars(owner).items():
            yield name, member.__func__ if type(member) in (staticmethod, classmethod) else member
        yield from enumerate(filter(_is_scripts_class, owner.__bases__))
    elif kind is not FunctionType:
        yield from [("class", kind)] * _is_scripts_class(kind)
    elif _is_scripts(owner.__code__, owner.__globals__):
        yield from _globals(owner.__code__, owner.__globals__)
        yield from [("defaults", owner.__defaults__), ("keywords", owner.__kwdefaults__)]
        for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                yield name, cell.cell_contents


def _globals(code: CodeType, namespace: dict[str, Any]) -> Iterator[tuple[str, object]]:
    for name in code.co_names:
        value = namespace.get(name)
        if type(value) is ModuleType and not _is_installed(vars(value).get("__file__")):
            yield from ((f"{name}.{each}", vars(value).get(each)) for each in code.co_names)
        elif not issubclass(type(value), type) or _is_scripts_class(value):
            yield name, value
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals(constant, namespace)


def _is_scripts(code: CodeType, namespace: dict[str, Any]) -> bool:
    return not _is_installed(code.co_filename) and not str(namespace.get("__name__")).startswith("instep.")


def _is_scripts_class(kind: Any) -> bool:
    return any(
        type(each) is FunctionType and _is_scripts(each.__code__, each.__globals__) for each in vars(kind).values()
    )


def _is_installed(file: str | None) -> bool:
    return not file or "-packages" in file or file.startswith((_STANDARD_LIBRARY, "<frozen"))
