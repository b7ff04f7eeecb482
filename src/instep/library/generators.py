"""Finding the generators that a script made itself, which no global seed reaches."""

import random
import sys
import sysconfig
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, get_args
from weakref import WeakKeyDictionary

import numpy as np
import torch

from instep.library import generator_state

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
Named = Mapping[str, Generator]  # by the path to each, which is the same in every process
Parts = Iterable[tuple[object, object]]
Level = list[tuple[str, Parts]]
CodeTest = Callable[[CodeType, dict[str, Any]], bool]  # takes a function's code and globals

KINDS = frozenset(get_args(Generator))
_DEPTH = 8  # to which everything is searched
_FULL_DEPTH = 64  # to which containers and what can be called or indexed are
_REACH = 4  # as in `trainer.data.splits["train"]`
_WIDTH = 64  # a longer list tends to hold samples
_ALIKE = 1024  # of more objects of one class in a list, the first stands for all
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_SEEDED_GLOBALLY = frozenset(["torch", "numpy", "instep", *sys.stdlib_module_names])  # their code keeps no generator
TRAINERS = frozenset(["accelerate", "lightning", "pytorch_lightning", "transformers", "trl"])  # they call the script
_ENTRIES = ("__call__", "forward", "__getitem__", "__getitems__", "__iter__", "__next__")
_CONTAINERS = frozenset([list, tuple, dict, OrderedDict])
_NO_GENERATORS = frozenset(
    [int, float, bool, str, bytes, type(None), set, np.ndarray, torch.Tensor, torch.nn.Parameter]
)

_projects: set[str] = set()  # installed packages that use the library, and so are the script's


def adopt(frame: FrameType) -> None:
    """Count this function's package as the script's, also if it is installed."""
    package = _package(frame.f_globals)
    if _is_installed(frame.f_code.co_filename) and package not in _SEEDED_GLOBALLY and package not in TRAINERS:
        _projects.add(package)


def held_by(*owners: object) -> Named:
    """Those that these objects keep in their attributes."""
    return _GeneratorSearch(enumerate(owners), through_code=False).generators


def used_by(*owners: object) -> Named:
    """Also those in the closures and globals that the script's functions and methods name."""
    return _GeneratorSearch(enumerate(owners), through_code=True).generators


def within_reach(frames: list[FrameType], with_locals: int, through: Callable[[object], bool]) -> dict[int, object]:
    """By id, what these functions' globals, and the first few's variables, hold by names that pass the test."""
    tables = [
        *map(local_variables, frames[:with_locals]),
        *{id(frame.f_globals): frame.f_globals for frame in frames}.values(),
    ]
    parts: Parts = [pair for table in tables for pair in table.items()]
    found: dict[int, object] = {}
    for _ in range(_REACH):
        new = {id(value): value for name, value in parts if through(name) and id(value) not in found}
        found |= new
        parts = [pair for value in new.values() for pair in parts_of(value)]
    return found


def parts_of(owner: object) -> Parts:
    """What it holds directly, and by which names."""
    return () if type(owner) is ModuleType else _data(owner)


class Callers:
    """The generators and modules that the script's running functions can name, outside the model.

    A search is repeated after `forget`, and when a variable holds another generator, as one made for each step does.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._functions: dict[int, _Function] = {}
        self.modules: WeakKeyDictionary[torch.nn.Module, str] = WeakKeyDictionary()  # with a name for each
        self._note(_GeneratorSearch([("", vars(each)) for each in model.modules()], False, model.modules()), "model")

    def forget(self) -> None:
        for function in self._functions.values():
            function.direct = None

    def used_at(self, frame: FrameType | None) -> Named:
        paths: dict[int, tuple[str, Generator]] = {}
        innermost = True
        while frame:
            code = frame.f_code
            if not (function := self._functions.get(id(code))):
                if innermost:
                    adopt(frame)
                function = self._functions[id(code)] = _Function(code, is_scripts(code, frame.f_globals))
            if function.is_scripts:
                innermost = False
                self._update(function, frame)
                for path, generator in function.found:
                    paths.setdefault(id(generator), (path, generator))
            frame = frame.f_back
        return dict(paths.values())

    def _update(self, function: "_Function", frame: FrameType) -> None:
        local, code = local_variables(frame), function.code
        variables: list[Any] = [*local.values(), *map(frame.f_globals.get, code.co_names)]
        direct = [] if KINDS.isdisjoint(map(type, variables)) else [each for each in variables if type(each) in KINDS]
        if direct == function.direct:
            return
        names = dict(_globals(code, frame.f_globals)) | local
        if function.first_names is None:
            function.first_names = frozenset(name for name, value in names.items() if value is not None)
        function.direct, function.found = direct, []
        # What earlier steps left in variables comes last: a resumed run lacks it, and must find the same paths.
        for group in names.keys() & function.first_names, names.keys() - function.first_names:
            roots = [(f"{code.co_qualname}.{name}", names[name]) for name in sorted(group)]
            search = _GeneratorSearch(roots, True, self._model.modules())
            function.found += search.generators.items()
            self._note(search, "", f".{code.co_qualname}.")

    def _note(self, search: "_GeneratorSearch", start: str, prefix: str = "..") -> None:
        for path, module in search.modules.items():
            if type(module).__hash__ is not None:
                self.modules.setdefault(
                    module, f"{start}.{path.removeprefix(prefix)}".replace("._modules", "").strip(".")
                )


@dataclass
class _Function:
    code: CodeType  # held, so that no other takes its id
    is_scripts: bool
    first_names: frozenset[str] | None = None
    direct: list[Generator] | None = None  # in its variables at the last search
    found: list[tuple[str, Generator]] = field(default_factory=list)


def local_variables(frame: FrameType) -> dict[str, Any]:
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
    states = [(generator, generator_state.get_state(generator)) for generator in generators.values()]
    try:
        yield
    finally:
        for generator, state in states:
            generator_state.set_state(generator, state)


class _GeneratorSearch:
    """Breadth first, in two rounds. A generator's path keys its stream, so the order of this search decides bits.

    The first round takes all that lies near. The second takes what that put off: long containers, installed code, other
    modules than the model, and greater depths.
    """

    def __init__(self, roots: Parts, through_code: bool, model: Iterable[torch.nn.Module] | None = None) -> None:
        self.generators: dict[str, Generator] = {}
        self.modules: dict[str, torch.nn.Module] = {}
        self._through_code, self._outside_model = through_code, model is not None
        # The global generators are seeded anyway. Holding what was seen keeps its id from being used again.
        known = (torch.default_generator, generator_state.global_numpy(), generator_state.GLOBAL_PYTHON, *(model or ()))
        self._seen = {id(each): each for each in known}
        self._put_off: Level = []
        level: Level = [("", roots)]
        for _ in range(_DEPTH):
            level = self._visit(level, near=True)
        level += self._put_off
        for _ in range(_FULL_DEPTH):
            level = self._visit(level, near=False)

    def _visit(self, level: Level, near: bool) -> Level:
        deeper: Level = []
        skipped = (ModuleType, random.SystemRandom, *[torch.optim.Optimizer] * self._outside_model)
        for path, parts in level:
            for name, part in parts:
                kind: Any = type(part)  # not isinstance, which asks lazy proxies for their class
                if kind in _NO_GENERATORS or (kind in _CONTAINERS and not part):
                    continue
                if id(part) in self._seen or issubclass(kind, skipped) or not (near or _may_draw(kind)):
                    continue
                self._seen[id(part)] = part
                if kind is dict and _holds_plain_values(part):
                    continue
                if issubclass(kind, Generator):
                    self.generators[f"{path}.{name}"] = part  # type: ignore[assignment]
                    continue
                inside = [*_data(part), *(_code(part) if self._through_code else ())]
                later = [*_among_many(part), *(_library_code(part) if self._through_code else ())]
                if self._outside_model and issubclass(kind, torch.nn.Module):
                    self.modules[f"{path}.{name}"], inside, later = part, [], inside + later  # type: ignore[assignment]
                if inside:
                    deeper.append((f"{path}.{name}", inside))
                if later:
                    (self._put_off if near else deeper).append((f"{path}.{name}", later))
        return deeper


@lru_cache(maxsize=4096)
def _may_draw(kind: type) -> bool:
    if issubclass(kind, Generator | list | tuple | dict | FunctionType | MethodType | partial | type):
        return True
    is_used = any(name in vars(each) for each in kind.__mro__ for name in _ENTRIES)
    return is_used or _is_class_of(kind, is_scripts)


def _holds_plain_values(table: Any) -> bool:
    """As each module's table of parameters does."""
    return _NO_GENERATORS.issuperset(map(type, table.values()))


def _among_many(owner: Any) -> Parts:
    """The entries of a long container that may hold a generator."""
    kind = type(owner)
    if not (kind in (list, tuple) or issubclass(kind, dict)):
        return ()
    values = dict.values(owner) if issubclass(kind, dict) else owner
    if len(values) <= _WIDTH:
        return ()
    wanted = set()
    for each, count in Counter(map(type, values)).items():
        if each in _NO_GENERATORS or not _may_draw(each):
            continue
        first = next(value for value in values if type(value) is each)
        if (count <= _ALIKE and each not in _CONTAINERS) or _holds_any(first):
            wanted.add(each)
    entries = () if not wanted else _entries(owner) if issubclass(kind, dict) else enumerate(owner)
    return [(name, value) for name, value in entries if type(value) in wanted]


def _holds_any(value: object, depth: int = _REACH) -> bool:
    if issubclass(type(value), Generator | FunctionType):
        return True
    return (
        depth > 0 and type(value) not in _NO_GENERATORS and any(_holds_any(part, depth - 1) for _, part in _data(value))
    )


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
        if _is_class_of(owner, is_scripts) or not _is_class_of(owner, is_other_library):
            yield from ((name, _unwrapped(member)) for name, member in vars(owner).items())
        yield from enumerate(each for each in owner.__bases__ if _is_class_of(each, is_scripts))
    elif kind is not FunctionType:
        yield from [("class", kind)] * _is_class_of(kind, is_scripts)
    elif is_scripts(owner.__code__, owner.__globals__):
        yield from _named_by(owner)


def _library_code(owner: Any) -> Parts:
    """Only what using the object runs. A library's other generators, as for the names of files, must not be seeded."""
    if type(owner) is FunctionType:
        return _named_by(owner) if is_other_library(owner.__code__, owner.__globals__) else ()
    kind: Any = owner if issubclass(type(owner), type) else type(owner)
    return _members_in_use(kind)


@lru_cache(maxsize=4096)
def _members_in_use(kind: type) -> Parts:
    bases = [each for each in kind.__mro__ if _is_class_of(each, is_other_library)]
    members = {name: _unwrapped(member) for each in reversed(bases) for name, member in vars(each).items()}
    used = [name for name in _ENTRIES if name in members]
    for name in used:
        if type(members[name]) is FunctionType:
            used += [each for each in members[name].__code__.co_names if each in members and each not in used]
    return [(f"class.{name}", members[name]) for name in used]


def _unwrapped(member: Any) -> Any:
    return member.__func__ if type(member) in (staticmethod, classmethod) else member


def _named_by(function: FunctionType) -> Iterator[tuple[object, object]]:
    yield from _globals(function.__code__, function.__globals__)
    yield from [("defaults", function.__defaults__), ("keywords", function.__kwdefaults__)]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents


def _globals(code: CodeType, namespace: dict[str, Any]) -> Iterator[tuple[str, object]]:
    for name in code.co_names:
        value = namespace.get(name)
        if type(value) is ModuleType:
            if not _is_installed(vars(value).get("__file__")) or _may_keep_generators(_package(vars(value))):
                yield from ((f"{name}.{each}", vars(value).get(each)) for each in code.co_names)
        elif not issubclass(type(value), type) or any(_is_class_of(value, each) for each in _FOLLOWED):
            yield name, value
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals(constant, namespace)


def is_scripts(code: CodeType, namespace: dict[str, Any]) -> bool:
    package = _package(namespace)
    return package in _projects or (not _is_installed(code.co_filename) and package != "instep")


def is_scripts_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return _is_class_of(kind, is_scripts) or not (_is_installed(file) or str(kind.__module__).startswith("instep."))


def is_other_library(code: CodeType, namespace: dict[str, Any]) -> bool:
    return not is_scripts(code, namespace) and _may_keep_generators(_package(namespace))


def is_unknown_package(module: str | None) -> bool:
    """Whether that is none of those whose code is known to keep no state from one call to the next."""
    package = str(module).partition(".")[0]
    return package not in _SEEDED_GLOBALLY and package not in TRAINERS


_FOLLOWED = (is_scripts, is_other_library)


def _may_keep_generators(package: str) -> bool:
    return package in _projects or package not in _SEEDED_GLOBALLY


def _is_class_of(kind: Any, follow: CodeTest) -> bool:
    return any(type(each) is FunctionType and follow(each.__code__, each.__globals__) for each in vars(kind).values())


def _package(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _is_installed(file: str | None) -> bool:
    return not file or "-packages" in file or file.startswith((_STANDARD_LIBRARY, "<frozen"))
