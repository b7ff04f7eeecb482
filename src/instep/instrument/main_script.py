"""Runs the user's program as `__main__`, exactly as Python would but for the passes over its code."""

import ast
import builtins
import os
import runpy
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from instep.instrument import source_rewriting, user_code
from instep.torch_compat import patch

on_error: list[Callable[[BaseException], None]] = []  # called with the exception that the program ends in

_run_module_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
_taken_over = False


def run(path: str, args: Sequence[str]) -> None:
    """As `python path args`, in a process that was started for something else."""
    _become_main([path, *args], os.path.dirname(os.path.realpath(path)))
    _to_the_end(lambda: _prepare(os.path.abspath(path))())


def run_module(name: str, args: Sequence[str]) -> None:
    """As `python -m name args`, in a process that was started for something else."""
    _become_main(["-m", *args], os.getcwd())
    _to_the_end(_run_module_as_main, name)


def take_over() -> None:
    """At start-up, arrange that the program on Python's command line is run from here.

    Python asks `sys.path_hooks` whether the script is a folder or an archive. If a hook claims it, Python calls
    `runpy._run_module_as_main`, which is the only way to supply a script's code without tracing.
    """
    global _taken_over
    if _taken_over or "__file__" in vars(sys.modules["__main__"]):
        return
    _taken_over = True
    patch.wrap(runpy, "_run_code", _run_code)
    if sys.argv[0].endswith(".py") and os.path.isfile(sys.argv[0]):
        sys.path_hooks.insert(0, _ScriptPathHook)


class _ScriptPathHook:
    def __init__(self, entry: str) -> None:
        if os.path.abspath(entry) != os.path.abspath(sys.argv[0]):
            raise ImportError
        sys.path_hooks.remove(_ScriptPathHook)
        # No Python frame may lie outside the script's, or `inspect.stack()` would show it. `str.format` is a function
        # in C that ignores Python's arguments and looks up its fields in turn, and a missing key calls a factory.
        self._program: defaultdict[int, Any] = defaultdict()
        start = partial("{0[0]}{1[0]}".format, defaultdict(self._before_start), self._program)
        self._undo = patch.replace(runpy, "_run_module_as_main", start)

    def _before_start(self) -> None:
        self._undo()
        path = sys.path.pop(0)
        sys.path_importer_cache[path] = None
        if not sys.flags.safe_path:
            sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        try:
            self._program.default_factory = _prepare(path, _reporting_errors)
        except BaseException as error:
            patch.hide_own_frames(error)
            raise

    def find_spec(self, *_: Any) -> ModuleSpec | None:
        return None


def _run_code(
    original: Callable[..., Any], code: CodeType, namespace: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """This is where `python -m` runs its module."""
    if namespace is vars(sys.modules["__main__"]) and "__file__" not in namespace:
        return _to_the_end(partial(original, code, namespace, *args, **kwargs))
    return original(code, namespace, *args, **kwargs)


def _become_main(argv: list[str], folder: str) -> None:
    sys.argv, sys.path[0] = argv, folder
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})


def _prepare(path: str, *further: source_rewriting.Pass) -> Callable[[], None]:
    user_code.adopt(path)
    stock = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
    namespace = vars(sys.modules["__main__"])
    namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    return partial(exec, source_rewriting.rewritten(path, stock, *further), namespace)


def _reporting_errors(tree: ast.Module, text: str) -> ast.Module:
    start = source_rewriting.preamble_length(tree)
    if not tree.body[start:]:
        return tree
    attempt: Any = ast.parse(
        f"try: pass\nexcept: __import__({__name__!r}, fromlist=['_']).tell_of_error(); raise"
    ).body[0]
    for node in ast.walk(attempt):
        ast.copy_location(node, tree.body[start])
    attempt.body = tree.body[start:]
    return ast.Module([*tree.body[:start], attempt], tree.type_ignores)


def tell_of_error() -> None:
    for listener in on_error:
        if (error := sys.exception()) is not None:
            listener(error)


def _to_the_end(program: Callable[..., Any], *args: Any) -> Any:
    try:
        return program(*args)
    except BaseException as error:
        patch.hide_own_frames(error)
        tell_of_error()
        raise
