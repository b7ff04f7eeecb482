"""Gives a folder's entries a fixed order, or its reverse. The file system promises none, and hosts differ in it."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import PurePath
from typing import Any

from instep.check.probes import nondeterminism, position

_MOST_READ_AHEAD = 10_000  # entries of a lazy listing; a script may want only the first of millions
_PATH_METHODS = ("glob", "rglob", "iterdir")


def in_fixed_order(function: Any) -> Any:
    """The function with its result put in order, if it is one that lists folders."""
    method = function.__name__ if isinstance(getattr(function, "__self__", None), PurePath) else ""
    arrange: Callable[[Any, bool], Any]
    if function is os.listdir or function is glob.glob:
        arrange = _sorted
    elif function is glob.iglob or method in _PATH_METHODS:
        arrange = _lazily_sorted
    elif function is os.scandir:
        arrange = _Entries
    elif function is os.walk or method == "walk":
        arrange = _walked
    else:
        return function
    # Ranks on one host see the same order, so it differs between launches and not between ranks.
    reverse = nondeterminism.sources.variation.varies(
        nondeterminism.suspect("listing", f"`{function.__name__}`", position.stack())
    )
    return lambda *args, **kwargs: arrange(function(*args, **kwargs), reverse)


def _sorted(entries: Iterable[Any], reverse: bool) -> list[Any]:
    return sorted(entries, key=os.fspath, reverse=reverse)


def _lazily_sorted(entries: Iterator[Any], reverse: bool) -> Iterator[Any]:
    yield from chain(_sorted(islice(entries, _MOST_READ_AHEAD), reverse), entries)


def _walked(levels: Iterator[Any], reverse: bool) -> Iterator[Any]:
    for folder, folders, files in levels:
        folders.sort(reverse=reverse)  # in place, since the walk goes on by this list
        yield folder, folders, _sorted(files, reverse)


class _Entries:
    """Stands for the iterator of `os.scandir`, which is a context manager too."""

    def __init__(self, entries: Any, reverse: bool) -> None:
        self.close, self._entries = entries.close, _lazily_sorted(entries, reverse)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
