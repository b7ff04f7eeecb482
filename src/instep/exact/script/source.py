"""The statements of a running function, found by their lines."""

import ast
import linecache
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from instep.library.control_flow import LoopStatement

Function = ast.FunctionDef | ast.Lambda
Loop = ast.For | ast.While
EXITS = ast.Break, ast.Continue, ast.Return, ast.Raise


def function(code: CodeType, namespace: dict[str, Any]) -> Function | None:
    """None where there is no source, or where two lambdas on a line cannot be told apart."""
    found = _parse(code.co_filename, namespace)[1].get((code.co_name, code.co_firstlineno), [])
    return found[0] if len(found) == 1 else None


def exists(file: str, namespace: dict[str, Any]) -> bool:
    return bool(linecache.getlines(file, namespace))


def body(frame: FrameType) -> list[ast.stmt]:
    if frame.f_code.co_name == "<module>":
        return _parse(frame.f_code.co_filename, frame.f_globals)[0]
    node = function(frame.f_code, frame.f_globals)
    return node.body if isinstance(node, ast.FunctionDef) else []


def for_statement(frame: FrameType) -> ast.For | None:
    """The one that is asking for its next item."""
    inner = next(reversed(list(around(body(frame), frame.f_lineno))), None)
    return inner if isinstance(inner, ast.For) else None


def loop_node(loop: LoopStatement, frame: FrameType) -> Loop | None:
    """`frame` is the loop's, and stands inside it."""
    lines = [line for start, _, line in loop.code.co_lines() if line and start in loop.offsets]
    found = [each for each in around(body(frame), frame.f_lineno) if isinstance(each, Loop)]
    return next((each for each in reversed(found) if all(_holds(each, line) for line in lines)), None)


def between(block: list[ast.stmt], start: float, end: float) -> Iterator[ast.stmt]:
    """What runs on the way from the statement on one line to that on another. Neither is included."""
    for statement in block:
        if start < statement.lineno and (statement.end_lineno or 0) < end:
            yield statement
        for inner in blocks(statement):
            # A block that leaves, as after a signal to stop, is not on the way.
            if _spans(inner, end) or (_spans(inner, start) and not isinstance(inner[-1], EXITS)):
                yield from between(inner, start, end)


def around(block: list[ast.stmt], line: int) -> Iterator[ast.stmt]:
    """The outermost first."""
    for statement in block:
        if _holds(statement, line):
            yield statement
            for inner in blocks(statement):
                yield from around(inner, line)


def blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return []
    clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    own = [getattr(statement, name, None) for name in ("body", "orelse", "finalbody")]
    return [block for block in (*own, *(each.body for each in clauses)) if block]


def _holds(statement: ast.stmt, line: float) -> bool:
    return _spans([statement], line)


def _spans(block: list[ast.stmt], line: float) -> bool:
    return block[0].lineno <= line <= (block[-1].end_lineno or 0)


_Parsed = tuple[list[ast.stmt], dict[tuple[str, int], list[Function]]]


def _parse(file: str, namespace: dict[str, Any]) -> _Parsed:
    return _parsed("".join(linecache.getlines(file, namespace)))


@lru_cache(maxsize=128)
def _parsed(text: str) -> _Parsed:
    """A file's statements, and its functions by name and first line."""
    module = ast.Module([], [])
    with suppress(SyntaxError, ValueError):
        module = ast.parse(text)
    functions: dict[tuple[str, int], list[Function]] = {}
    for node in ast.walk(module):
        if isinstance(node, Function):
            line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            functions.setdefault((getattr(node, "name", "<lambda>"), line), []).append(node)
    return module.body, functions
