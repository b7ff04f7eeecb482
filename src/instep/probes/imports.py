"""Passes over the syntax trees of the user's files, applied as Python loads them."""

import ast
import marshal
import os
import runpy
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source, decode_source
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from xxhash import xxh3_128_digest

from instep.probes import usercode
from instep.torch_internals import patch

Pass = Callable[[ast.Module, str], ast.Module]  # it is given the tree and the file's text

LAST = "markers"  # this pass puts one node in several places, which a later pass would change twice

cache_folder: Path | None = None  # in place of `__pycache__`, for launches whose writes to that are thrown away

_passes: dict[str, Pass] = {}
_version = bytearray()  # of the passes' own code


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


def rewritten(path: str, stock: CodeType) -> CodeType:
    """The file's code after the passes. Python has compiled it already, and so has given its errors and warnings."""
    try:
        with warnings.catch_warnings(action="ignore"):
            text = decode_source(Path(path).read_bytes())
            tree = ast.parse(text, path)
            for transform in _passes.values():
                tree = transform(tree, text)
            return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)
    except Exception as error:  # such as an expression nested deeper than a pass can recurse
        print(f"instep: cannot follow the code of {path}: {error!r}", file=sys.stderr)
        return stock


def _module_code(original: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
    # A subclass of the loader may have rewritten the code in its own way, which must not be lost.
    if type(loader) is not SourceFileLoader or not usercode.is_user_file(loader.path):
        return original(loader, name)
    key = xxh3_128_digest(_version + os.fsencode(loader.path) + loader.get_data(loader.path))
    stem = cache_folder / key.hex() if cache_folder else Path(cache_from_source(loader.path))
    cache = stem.with_suffix(f".instep-{'-'.join(_passes)}.pyc")
    with suppress(OSError, EOFError, ValueError):
        if (stored := cache.read_bytes()).startswith(key):
            return marshal.loads(stored[len(key) :])
    code = rewritten(loader.path, original(loader, name))
    if cache_folder or not sys.dont_write_bytecode:
        loader.set_data(str(cache), key + marshal.dumps(code))
    return code


def _run_path_code(original: Callable[..., Any], *args: Any) -> Any:
    """This is how a child of mp.spawn loads the script. Some Python releases return the path with the code."""
    result, path = original(*args), os.fspath(args[-1])
    if not usercode.is_user_file(path) and not usercode.is_script(path):
        return result
    usercode.adopt(path)
    return (rewritten(path, result[0]), result[1]) if isinstance(result, tuple) else rewritten(path, result)
