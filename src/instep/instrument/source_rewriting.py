"""Passes over the syntax trees of the user's files, applied as Python loads them."""

import ast
import gc
import marshal
import os
import runpy
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source, decode_source
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from xxhash import xxh3_128_digest

from instep.instrument import original_code, user_code
from instep.torch_compat import patch

Pass = Callable[[ast.Module, str], ast.Module]  # it is given the tree and the file's text

# This pass puts one node in several places, which a later pass would change twice. It gives its nodes their locations.
LAST = "markers"

cache_folder: Path | None = None  # in place of `__pycache__`, for launches whose writes to that are thrown away

_passes: dict[str, Pass] = {}
_version = bytearray(b"2")  # of the cache's format, and then of the passes' own code


def add_pass(name: str, transform: Pass, *uses: ModuleType) -> None:
    """Results are cached, so a pass depends on nothing but its arguments, its own module and those that it `uses`."""
    if not _passes:
        patch.wrap(SourceFileLoader, "get_code", _module_code)
        patch.wrap(runpy, "_get_code_from_file", _run_path_code)
    _passes[name] = transform
    if LAST in _passes:
        _passes[LAST] = _passes.pop(LAST)
    for module in (sys.modules[transform.__module__], *uses):
        _version.extend(xxh3_128_digest(Path(module.__file__ or "").read_bytes()))


def rewritten(path: str, stock: CodeType, *further: Pass) -> CodeType:
    """The file's code after the passes. Python has compiled it already, and so has given its errors and warnings."""
    return _registered(*_compile(path, stock, further))


def preamble_length(tree: ast.Module) -> int:
    """How many statements must stay first: the docstring, and imports from `__future__`."""
    futures = sum(isinstance(each, ast.ImportFrom) and each.module == "__future__" for each in tree.body)
    return futures + (ast.get_docstring(tree, clean=False) is not None)


def _registered(code: CodeType, unmarked: CodeType) -> CodeType:
    if code is not unmarked:
        original_code.registry.add(code, unmarked)
    return code


def _compile(path: str, stock: CodeType, further: Sequence[Pass] = ()) -> tuple[CodeType, CodeType]:
    """The code after all passes, and that without the markers."""

    def compiled(tree: ast.Module, has_locations: bool = False) -> CodeType:
        return compile(tree if has_locations else ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)

    try:
        with warnings.catch_warnings(action="ignore"), _without_garbage_collection():
            text = decode_source(Path(path).read_bytes())
            tree, unmarked = ast.parse(text, path), None
            for name, transform in _passes.items():
                if name == LAST:
                    unmarked = compiled(tree) if len(_passes) > 1 else stock
                tree = transform(tree, text)
            for transform in further:
                tree = transform(tree, text)
            code = compiled(tree, has_locations=LAST in _passes and not further)
            del tree
            return code, unmarked or code
    except Exception as error:  # such as an expression nested deeper than a pass can recurse
        print(f"instep: cannot follow the code of {path}: {error!r}", file=sys.stderr)
        return stock, stock


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A tree has no cycles, but enough nodes to set off full collections, which are slow once torch has loaded."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _module_code(original: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
    # A subclass of the loader may have rewritten the code in its own way, which must not be lost.
    if type(loader) is not SourceFileLoader or not user_code.is_user_file(loader.path):
        return original(loader, name)
    key = xxh3_128_digest(_version + os.fsencode(loader.path) + loader.get_data(loader.path))
    stem = cache_folder / key.hex() if cache_folder else Path(cache_from_source(loader.path))
    cache = stem.with_suffix(f".instep-{'-'.join(_passes)}.pyc")
    with suppress(OSError, EOFError, ValueError):
        if (stored := cache.read_bytes()).startswith(key):
            return _registered(*marshal.loads(stored[len(key) :]))
    codes = _compile(loader.path, original(loader, name))
    if cache_folder or not sys.dont_write_bytecode:
        loader.set_data(str(cache), key + marshal.dumps(codes))
    return _registered(*codes)


def _run_path_code(original: Callable[..., Any], *args: Any) -> Any:
    """This is how a child of mp.spawn loads the script. Some Python releases return the path with the code."""
    result, path = original(*args), os.fspath(args[-1])
    if not user_code.is_user_file(path) and not user_code.is_script(path):
        return result
    user_code.adopt(path)
    return (rewritten(path, result[0]), result[1]) if isinstance(result, tuple) else rewritten(path, result)
