"""This process's orders and its file of events. A child that is forked begins a file of its own."""

import functools
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from instep.check.probes import journal
from instep.check.scaling import events
from instep.instrument.log import Writer

orders = events.Orders()

_directory = Path()
_writers: dict[int, Writer] = {}
_said: set[object] = set()


def begin(directory: Path, given: events.Orders) -> None:
    global _directory, orders
    _directory, orders = directory, given


def path(suffix: str) -> Path:
    return _directory / f"{os.getpid()}-{len(journal.lineage)}{suffix}"


def write(event: events.Event) -> None:
    if (pid := os.getpid()) not in _writers:
        _writers[pid] = Writer(path(events.SUFFIX))
        _writers[pid].write(events.Born(journal.lineage))
    _writers[pid].write(event)


def once(event: events.Event) -> None:
    if event not in _said:
        _said.add(event)
        write(event)


def guarded(observer: Callable[..., Any]) -> Callable[..., Any]:
    """An observer that fails spoils the launch for this question only, and the script goes on."""

    @functools.wraps(observer)
    def safe(*args: Any, **kwargs: Any) -> Any:
        try:
            return observer(*args, **kwargs)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            once(events.Failed(f"instep failed in {observer.__name__} ({frame.name}:{frame.lineno}): {error!r}"[:300]))

    return safe
