"""Guesses whether an iterable dataset goes on for ever. Ending one would make epochs that the real job does not have.

The guess decides only whether the dataset's epochs are shortened.
"""

import ast
import inspect
import itertools
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from instep.check.probes import datasets, operands
from instep.instrument import user_code

_DEEPEST_CALL = 2  # `__iter__` may leave the loop to a method, and that to a function


def looks_endless(dataset: Any) -> bool:
    return any(_loops(getattr(type(each), "__iter__", None), each, _DEEPEST_CALL) for each in datasets.layers(dataset))


def _loops(function: Any, owner: Any, depth: int) -> bool:
    """Whether it has a `while True`, or calls one of itertools' endless iterators, or a generator that loops."""
    if not inspect.isfunction(function := inspect.unwrap(function)):
        return False
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, SyntaxError):
        return False
    if any(isinstance(each, ast.While) and isinstance(each.test, ast.Constant) and each.test.value for each in nodes):
        return True
    scope = _scope(function, nodes)
    for call in (each for each in nodes if isinstance(each, ast.Call)):
        callee = _callee(ast.unparse(call.func), function, owner, scope)
        if callee is itertools.cycle or callee is itertools.count:
            return True
        if callee is itertools.repeat and len(call.args) + len(call.keywords) == 1:
            return True
        if depth and _is_users_generator(callee) and _loops(callee, owner, depth - 1):
            return True
    return False


def _is_users_generator(value: Any) -> bool:
    is_generator = inspect.isfunction(value) and inspect.isgeneratorfunction(value)
    return is_generator and user_code.is_user_file(value.__code__.co_filename)


def _scope(function: Any, nodes: list[ast.AST]) -> Mapping[str, Any]:
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            scope[name] = cell.cell_contents
    for node in nodes:
        if isinstance(node, ast.Import):
            scope |= {each.asname or each.name: itertools for each in node.names if each.name == "itertools"}
        elif isinstance(node, ast.ImportFrom) and node.module == "itertools":
            scope |= {each.asname or each.name: getattr(itertools, each.name, None) for each in node.names}
    return scope


def _callee(dotted: str, function: Any, owner: Any, scope: Mapping[str, Any]) -> Any:
    first, _, method = dotted.partition(".")
    if (first,) == function.__code__.co_varnames[: min(function.__code__.co_argcount, 1)]:
        return inspect.getattr_static(owner, method, None)
    return operands.look_up(dotted, scope)
