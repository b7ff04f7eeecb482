"""This process's record file. A child that is forked begins one of its own."""

import functools
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from instep.check import events
from instep.instrument.log import Writer

lineage = ""

_directory: Path | None = None
_writer: Writer | None = None
_children = 0
_coming: str | None = None
_forking = ""
_said: set[object] = set()


def begin(directory: Path, name: str, rank: int | None) -> None:
    global _directory, lineage
    _directory, lineage = directory, name
    _open(rank)
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def write(event: events.Event) -> None:
    if _directory:
        (_writer or _open(None)).write(event)


def silently(action: Callable[..., Any], *args: Any) -> Any:
    """Nothing is recorded while the action runs, so an observer that fails in it raises."""
    global _directory
    directory, _directory = _directory, None
    try:
        return action(*args)
    finally:
        _directory = directory


def once(event: events.Event) -> None:
    if event not in _said:
        _said.add(event)
        write(event)


def next_child() -> str:
    """The lineage of the next process that this one starts."""
    global _children
    _children += 1
    return f"{lineage}/{_children - 1}"


def fork_aside() -> int:
    """Fork without changing the lineage of later children, which must be the same in launches that do not."""
    global _coming
    _coming = f"{lineage}/aside"
    try:
        return os.fork()
    finally:
        _coming = None


def guarded(observer: Callable[..., Any]) -> Callable[..., Any]:
    """An observer that fails is recorded as such, and the script goes on."""

    @functools.wraps(observer)
    def safe(*args: Any, **kwargs: Any) -> Any:
        try:
            return observer(*args, **kwargs)
        except Exception as error:
            if not _directory:
                raise
            cause = traceback.format_exception_only(error)[-1].strip()
            once(events.ProbeFailed(f"{observer.__module__}.{observer.__name__}: {cause}"[:300]))

    return safe


def _open(rank: int | None) -> Writer:
    global _writer
    assert _directory
    _writer = Writer(_directory / f"{os.getpid()}-{len(lineage)}{events.SUFFIX}")
    _writer.write(events.Born(lineage, rank))
    return _writer


def _before_fork() -> None:
    global _forking
    _forking = _coming or next_child()


def _in_child() -> None:
    global _writer, _children, lineage
    _writer, _children, lineage = None, 0, _forking
