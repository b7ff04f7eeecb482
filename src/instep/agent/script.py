"""Runs the user's program as `__main__`, exactly as Python would but for the passes over its code."""

import builtins
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from instep.probes import imports, usercode
from instep.torch_internals import patch

# Called with the exception that the program ends in, or with None.
on_end: list[Callable[[BaseException | None], None]] = []

_run_module_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
_taken_over = False


def run(path: str, args: Sequence[str]) -> None:
    """As `python path args`, in a process that was started for something else."""
    _become_main([path, *args], os.path.dirname(os.path.realpath(path)))
    _to_the_end(_execute, os.path.abspath(path))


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
    patch.wrap(runpy, "_run_module_as_main", _main)
    if sys.argv[0].endswith(".py") and os.path.isfile(sys.argv[0]):
        sys.path_hooks.insert(0, _Claim)


class _Claim:
    def __init__(self, entry: str) -> None:
        if os.path.abspath(entry) != os.path.abspath(sys.argv[0]):
            raise ImportError
        sys.path_hooks.remove(_Claim)

    def find_spec(self, *_: Any) -> ModuleSpec | None:
        return None


def _main(original: Callable[..., None], *args: Any) -> None:
    if not isinstance(sys.path_importer_cache.get(sys.path[0]), _Claim):
        return _to_the_end(original, *args)
    path = sys.path.pop(0)
    sys.path_importer_cache[path] = None
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    _to_the_end(_execute, path)


def _become_main(argv: list[str], folder: str) -> None:
    sys.argv, sys.path[0] = argv, folder
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})


def _execute(path: str) -> None:
    usercode.adopt(path)
    stock = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
    namespace = vars(sys.modules["__main__"])
    namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    exec(imports.rewritten(path, stock), namespace)


def _to_the_end(program: Callable[..., None], *args: Any) -> None:
    ending = None
    try:
        program(*args)
    except BaseException as error:
        patch.hide_own_frames(error)
        ending = error
        raise
    finally:
        for listener in on_end:
            listener(ending)
        del ending
