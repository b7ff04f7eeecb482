"""Which of the script's places a value may be computed from, as they were when some statements began.

The script's own functions and modules are followed, and on request those of installed libraries. The result of any call
but the script's depends on all its arguments. So a place that is named here may well have no effect, and only an
experiment can tell.
"""

import ast
import builtins
import inspect
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from instep.exact.script import source
from instep.exact.script.places import MISSING, VariablePath
from instep.library.generators import is_scripts, is_scripts_class, is_unknown_package
from instep.library.nested import Attribute
from instep.torch_compat import training as internals

Places = frozenset[VariablePath]

_MOST_CALLS = 4096  # that are followed, which takes about a second; enough for each block of a deep model
_DEEPEST = 16  # calls in calls, far from Python's own limit
_OVERWRITES = frozenset(["clear", "copy_", "fill_", "normal_", "uniform_", "zero_"])
_MOVES = frozenset(["cuda", "to"])  # their arguments name a device, and often by the rank
_DATA = Tensor, np.ndarray, np.generic, list, tuple, set, int, float, str, type(None)


class Value(NamedTuple):
    sources: Places = frozenset()
    place: VariablePath | None = None  # if it is what that holds
    parts: "dict[Any, Value] | None" = None  # of a tuple or dict that is written out
    receiver: "Value | None" = None  # of a method
    is_partial: bool = False  # a library's result, which may depend on its arguments in ways that were not followed

    @property
    def found(self) -> Any:
        return self.place.value if self.place else MISSING

    @property
    def places(self) -> Places:
        return self.sources | {self.place} if self.place else self.sources


def mixed(values: Iterable[Value]) -> Value:
    return Value(frozenset().union(*(each.places for each in values)))


@dataclass
class Scope:
    code: CodeType
    namespace: dict[str, Any]
    holders: dict[str, Any]  # of its variables that exist: the frame, or cells
    number: int | None = None  # of a call that is followed, whose other variables are new
    results: list[Value] = field(default_factory=list)


class SourceDataFlow:
    def __init__(self, into_libraries: bool = False) -> None:
        self.reaches_loss: Places = frozenset()  # or is yielded by a running function
        self.touched: dict[Hashable, VariablePath] = {}
        self.advanced: set[VariablePath] = set()  # iterators
        self._written: dict[Hashable, Value] = {}
        self._control: Places = frozenset()  # what decides whether the present statement runs
        self._calls, self._running = count(), list[CodeType]()
        self._modules: set[int] = set()
        self.unreadable: set[VariablePath] = set()  # a library's compiled objects, and its functions without a source
        self.of_libraries: set[Hashable] = set()  # those of `touched` that only a library's code names
        self._into_libraries, self._library_calls, self._library_depth = into_libraries, count(), 0

    def run(self, frame: FrameType, statements: Iterable[ast.stmt]) -> None:
        self._block(statements, scope_of(frame))

    def run_loop(self, frame: FrameType, loop: ast.For) -> None:
        """One iteration, whose item depends on nothing but its number."""
        scope, item = scope_of(frame), Value()
        if isinstance(loop.iter, ast.Call) and self._value(loop.iter.func, scope).found is enumerate:
            self.advanced.add(number := VariablePath.of(MISSING, "enumerate"))
            item = Value(frozenset([number]), parts={0: Value(frozenset([number])), 1: Value()})
        self._assign(loop.target, item, scope)
        self._block(loop.body, scope)

    def decide(self, test: ast.expr, scope: Scope) -> bool | None:
        """A subclass may know which way a branch goes."""
        return None

    def on_call(self, function: Value, node: ast.Call, scope: Scope) -> Value:
        """What else the result of a call that is not followed depends on."""
        return Value()

    def on_loop(self, items: Value, node: ast.expr, scope: Scope) -> None:
        pass

    def is_skipped(self, statement: ast.stmt, scope: Scope) -> bool:
        return isinstance(statement, ast.Assert | ast.Raise)

    def _block(self, statements: Iterable[ast.stmt], scope: Scope) -> None:
        for statement in statements:
            if not self.is_skipped(statement, scope):
                self._statement(statement, scope)

    def _statement(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                result = self._value(value, scope)
                for target in targets:
                    self._assign(target, result, scope)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, self._value(value, scope), scope)
            case ast.AugAssign(target=target, value=value):
                self._assign(target, mixed([self._value(target, scope), self._value(value, scope)]), scope)
            case ast.If(test=test, body=body, orelse=otherwise):
                if (taken := self.decide(test, scope)) is not None:
                    self._block(body if taken else otherwise, scope)
                else:
                    self._branches(self._value(test, scope), [body, otherwise], scope)
            case ast.For() | ast.While():
                control, head = self._control, node.iter if isinstance(node, ast.For) else node.test
                items = self._value(head, scope)
                if isinstance(node, ast.For):
                    self.on_loop(items, head, scope)
                    self._assign(node.target, mixed([items]), scope)
                self._branches(items, [node.body + node.orelse, []], scope)
                self._control = control
            case ast.With(items=contexts, body=body):
                for each in contexts:
                    self._assign(each.optional_vars, mixed([self._value(each.context_expr, scope)]), scope)
                self._block(body, scope)
            case ast.Try():
                self._block(node.body + node.orelse + node.finalbody, scope)
            case ast.Match(subject=subject, cases=cases):
                self._branches(self._value(subject, scope), [each.body for each in cases], scope)
            case ast.Return(value=ast.expr() as value):
                scope.results.append(self._controlled(self._value(value, scope)))
            case ast.FunctionDef(name=name):
                self._assign(ast.Name(name), self._parts_of(node, scope), scope)
            case ast.Expr(value=ast.Call() as call):
                self._call(call, scope, for_effect=True)
            case ast.Expr(value=value):
                self._value(value, scope)

    def _branches(self, test: Value, blocks: list[list[ast.stmt]], scope: Scope) -> None:
        before, control, outcomes = self._written, self._control, []
        for block in blocks:
            self._written, self._control = dict(before), control | test.places
            self._block(block, scope)
            outcomes.append(self._written)
            if any(isinstance(each, ast.Break | ast.Continue | ast.Return) for own in block for each in ast.walk(own)):
                control = self._control  # it also decides whether the statements after it run
        self._written, self._control = dict(before), control
        for key in {key for outcome in outcomes for key, value in outcome.items() if value is not before.get(key)}:
            values = [each.get(key, Value(place=self.touched.get(key))) for each in outcomes]
            kept = {each.place for each in values}
            if len(kept) == 1:
                self._written[key] = Value(frozenset().union(*(each.sources for each in values)), kept.pop())
            else:
                self._written[key] = mixed(values)

    def _controlled(self, value: Value) -> Value:
        return value._replace(sources=value.sources | self._control) if self._control else value

    def _assign(self, target: ast.expr | None, value: Value, scope: Scope) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            parts = value.parts if value.parts and len(value.parts) == len(target.elts) else {}
            for index, each in enumerate(target.elts):
                self._assign(each, parts.get(index, mixed([value])), scope)
        elif isinstance(target, ast.Starred):
            self._assign(target.value, value, scope)
        elif isinstance(target, ast.Name):
            self._written[self._variable(target.id, scope)] = self._controlled(value)
        elif isinstance(target, ast.Attribute | ast.Subscript):
            owner = self._value(target.value, scope)
            if (key := self._part(owner, target, scope)) is not None:
                self._written[key] = self._controlled(value)
            else:
                self._add_to(target.value, owner, value, scope)

    def _add_to(self, target: ast.expr, before: Value, value: Value, scope: Scope) -> None:
        if value.places:
            self._assign(target, Value(before.sources | value.places, before.place), scope)

    def _variable(self, name: str, scope: Scope) -> Hashable:
        if name in scope.holders:
            return self._touch(VariablePath(scope.holders[name], name, name))
        if name in scope.code.co_varnames or name in scope.code.co_cellvars:
            return scope.number, name, None
        is_built_in = name not in scope.namespace and name in vars(builtins)
        return self._touch(VariablePath(vars(builtins) if is_built_in else scope.namespace, name, name))

    def _part(self, owner: Value, node: ast.Attribute | ast.Subscript, scope: Scope) -> Hashable:
        """None unless it is a place of its own."""
        if owner.place is None or owner.found is MISSING:
            return None
        if isinstance(node, ast.Attribute):
            kind = type(owner.found)
            is_data = issubclass(kind, _DATA) or (issubclass(kind, dict) and hasattr(dict, node.attr))
            return None if is_data else self._touch(owner.place.part(Attribute(node.attr)))
        if isinstance(node.slice, ast.Constant) and issubclass(type(owner.found), dict | list | tuple):
            return self._touch(owner.place.part(node.slice.value))
        return None

    def _touch(self, place: VariablePath) -> Hashable:
        if not self._library_depth:
            self.of_libraries.discard(place.identity)
        elif place.identity not in self.touched:
            self.of_libraries.add(place.identity)
        return self.touched.setdefault(place.identity, place).identity

    def _read(self, key: Hashable) -> Value:
        return self._written.get(key) or Value(place=self.touched.get(key))

    def _value(self, node: ast.AST, scope: Scope) -> Value:
        match node:
            case ast.Name(id=name):
                return self._read(self._variable(name, scope))
            case ast.Attribute() | ast.Subscript():
                return self._member(self._value(node.value, scope), node, scope)
            case ast.Call():
                return self._call(node, scope)
            case ast.Tuple(elts=entries) if not any(isinstance(each, ast.Starred) for each in entries):
                parts: dict[Any, Value] = {index: self._value(each, scope) for index, each in enumerate(entries)}
                return mixed(parts.values())._replace(parts=parts)
            case ast.Dict(keys=keys, values=entries) if all(isinstance(each, ast.Constant) for each in keys):
                parts = {vars(key)["value"]: self._value(each, scope) for key, each in zip(keys, entries, strict=True)}
                return mixed(parts.values())._replace(parts=parts)
            case ast.NamedExpr(target=target, value=value):
                self._assign(target, result := self._value(value, scope), scope)
                return result
            case ast.Yield() | ast.YieldFrom():
                scope.results.append(result := self._controlled(self._parts_of(node, scope)))
                self.reaches_loss |= result.places if scope.number is None else frozenset()
                return Value()
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                for clause in node.generators:
                    self.on_loop(items := self._value(clause.iter, scope), clause.iter, scope)
                    self._assign(clause.target, mixed([items]), scope)
        return self._parts_of(node, scope)

    def _parts_of(self, node: ast.AST, scope: Scope) -> Value:
        return mixed([self._value(each, scope) for each in ast.iter_child_nodes(node)])

    def _member(self, owner: Value, node: ast.Attribute | ast.Subscript, scope: Scope) -> Value:
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and owner.parts:
            return owner.parts.get(node.slice.value, mixed([owner]))
        if (key := self._part(owner, node, scope)) is None:
            index = [self._value(node.slice, scope)] if isinstance(node, ast.Subscript) else []
            return mixed([owner, *index])._replace(receiver=owner)
        value = self._read(key)
        if type(value.found) is property:
            result = self._follow(value.found.fget, [owner], {}, Value())
            return mixed([owner]) if result is None else mixed([owner, result]) if result.is_partial else result
        is_own = not isinstance(node, ast.Attribute) or node.attr in getattr(owner.found, "__dict__", ())
        return value._replace(sources=value.sources | owner.sources, receiver=None if is_own else owner)

    def _call(self, node: ast.Call, scope: Scope, for_effect: bool = False) -> Value:
        function, method = self._value(node.func, scope), getattr(node.func, "attr", None)
        values = [self._value(each, scope) for each in node.args]
        keywords = {each.arg: self._value(each.value, scope) for each in node.keywords if each.arg != "device"}
        given = mixed([] if method in _MOVES else [*values, *keywords.values()])
        starred = next((at for at, each in enumerate(node.args) if isinstance(each, ast.Starred)), len(values))
        rest = mixed([*values[starred:], keywords.pop(None, Value())])
        # A library's call whose result is dropped tends to be a logger's, and is not followed.
        followed = self._enter(function, values[:starred], keywords, rest, self._into_libraries and not for_effect)
        if followed is not None and not followed.is_partial:
            return followed
        callbacks = [self._enter(each, [], {}, given) for each in values if not isinstance(each.found, type)]
        owner = function.receiver or Value()
        given = mixed([given, self.on_call(function, node, scope)])
        result = mixed([function, owner, given, *filter(None, [followed, *callbacks])])
        if method == "backward":
            self.reaches_loss |= result.places | self._control
        elif function.found is next and values and values[0].place:
            self.advanced.add(values[0].place)
        elif function.found is torch.distributed.get_rank and torch.distributed.is_initialized():
            return Value(place=VariablePath.of(torch.distributed.get_rank(), "get_rank()"))
        elif for_effect and isinstance(node.func, ast.Attribute) and function.receiver:
            if method in _OVERWRITES:
                self._assign(node.func.value, given, scope)
            else:
                self._add_to(node.func.value, owner, given, scope)
        return result

    def _enter(
        self, function: Value, values: list[Value], keywords: dict[Any, Value], rest: Value, library: bool = True
    ) -> Value | None:
        """None if it is no code that is followed."""
        found, label = function.found, function.place.label if function.place else ""
        kind = type(found)
        if issubclass(kind, nn.Module):
            return self._module(function, values, keywords, rest)
        if kind is partial:
            held = {
                key: Value(place=VariablePath.of(each, label))
                for key, each in (*enumerate(found.args), *found.keywords.items())
            }
            values = [held.pop(index) for index in range(len(found.args))] + values
            return self._enter(Value(place=VariablePath.of(found.func, label)), values, held | keywords, rest, library)
        if kind is MethodType:
            found, values = found.__func__, [Value(place=VariablePath.of(found.__self__, "self")), *values]
        elif kind is staticmethod:
            found = found.__func__
        elif kind in (FunctionType, classmethod) and function.receiver:
            found, values = getattr(found, "__func__", found), [function.receiver, *values]
        elif kind is not FunctionType and is_scripts_class(kind) and callable(found):
            found, values = kind.__call__, [function, *values]
        elif type(call := inspect.getattr_static(kind, "__call__", None)) is FunctionType:
            found, values = call, [function, *values]
        if library and self._into_libraries and function.place and _is_unreadable(found, function):
            self.unreadable.add(function.place)
        return self._follow(found, values, keywords, rest, library)

    def _module(self, module: Value, values: list[Value], keywords: dict[Any, Value], rest: Value) -> Value:
        """A library's module may call any of its parts, and any module its hooks."""
        assert module.place
        is_new = id(module.found) not in self._modules
        self._modules.add(id(module.found))
        given = mixed([*values, *keywords.values(), rest, Value(module.sources)])
        own = self._follow(type(module.found).forward, [module, *values], keywords, rest)
        results: list[Value | None] = [given if own is None else mixed([own, given]) if own.is_partial else own]
        for name, part in module.found.named_modules() if is_new else ():
            hooks = [hook for table in internals.hook_tables(part) for hook in table.values()]
            results += [self._enter(Value(place=VariablePath.of(hook, "hook")), [], {}, Value()) for hook in hooks]
            if id(part) not in self._modules:
                self._modules.add(id(part))
                place = VariablePath.of(part, f"{module.place.label}.{name}")
                results.append(self._follow(type(part).forward, [Value(place=place)], {}, Value()))
        first, *others = filter(None, results)
        return mixed([first, *others]) if mixed(others).places else first

    def _follow(
        self, function: Any, values: list[Value], keywords: dict[Any, Value], rest: Value, library: bool = True
    ) -> Value | None:
        while type(function) is FunctionType and "__wrapped__" in vars(function):
            function = vars(function)["__wrapped__"]
        if type(function) is not FunctionType:
            return None
        is_own = is_scripts(code := function.__code__, function.__globals__)
        if not (is_own or (library and self._into_libraries and is_unknown_package(function.__module__))):
            return None
        # Each has its own budget, so that no library keeps the script's code from being read.
        number = next(self._calls) if is_own else -1 - next(self._library_calls)
        if code in self._running or len(self._running) == _DEEPEST or abs(number) > _MOST_CALLS:
            return None
        if not (node := source.function(code, function.__globals__)):
            return None
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        scope, control, outer = Scope(code, function.__globals__, cells, number), self._control, self._written
        self._written = outer | {
            (number, name, None): value for name, value in _arguments(function, values, keywords, rest).items()
        }
        self._running.append(code)
        self._library_depth += not is_own
        self._block([ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body, scope)
        self._library_depth -= not is_own
        self._running.pop()
        self._control = control
        for name in *code.co_varnames, *code.co_cellvars:
            self._written.pop((number, name, None), None)
        if not is_own:
            return mixed(scope.results)._replace(is_partial=True)
        return scope.results[0] if len(scope.results) == 1 else mixed(scope.results)


def _is_unreadable(found: Any, function: Value) -> bool:
    """A compiled function that belongs to no object is taken to keep nothing, as kernels do not."""
    if type(found) is FunctionType:
        file = found.__code__.co_filename
        is_installed = not (file.startswith("<") or is_scripts(found.__code__, found.__globals__))
        return is_installed and is_unknown_package(found.__module__) and not source.exists(file, found.__globals__)
    # A compiled class's method is a descriptor, and not a function of Python's.
    kind = type(function.receiver.found) if function.receiver else type(None)
    is_method = inspect.ismethoddescriptor(found) and not issubclass(kind, ModuleType | type)
    return is_method and is_unknown_package(kind.__module__) and not issubclass(kind, nn.Module | dict)


def scope_of(frame: FrameType) -> Scope:
    code = frame.f_code
    return Scope(code, frame.f_globals, dict.fromkeys([*code.co_varnames, *code.co_cellvars, *code.co_freevars], frame))


def _arguments(
    function: FunctionType, values: list[Value], keywords: dict[Any, Value], rest: Value
) -> dict[str, Value]:
    code = function.__code__
    named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    others = mixed([*values[code.co_argcount :], *(each for key, each in keywords.items() if key not in named), rest])
    # Variables that are no arguments get this too, and are assigned before they are read.
    bound = dict.fromkeys(code.co_varnames, others) | dict.fromkeys(named, rest)
    for name, default in zip(reversed(named[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False):
        bound[name] = Value(rest.places, VariablePath.of(default, name))
    given = dict(zip(named[: code.co_argcount], values, strict=False))
    return bound | given | {key: each for key, each in keywords.items() if key in named}
