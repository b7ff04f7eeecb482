"""A process's file of events, and the one policy for a probe that fails.

This module imports no torch, so it can be used before the job has.
"""

import functools
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from instep.instrument.log import Writer

P = ParamSpec("P")
R = TypeVar("R")
OnFailure = Callable[[Exception, str], object]  # it is given the error, and the name of the function that raised it

_MAX_REASON = 300  # characters; a message may quote a whole tensor


class Journal:
    """The events of this process. A forked child begins a file of its own with the first event that it writes."""

    def __init__(self, failure: Callable[[str], object]) -> None:
        """`failure(reason)` makes the event that says that a probe failed."""
        self._failure = failure
        self._path: Callable[[], Path] | None = None
        self._header: Callable[[], object] | None = None
        self._writer: Writer | None = None
        self._pid = 0  # of the process that opened the writer
        self._written: set[object] = set()

    def start(self, path: Callable[[], Path], header: Callable[[], object] | None = None) -> None:
        """Nothing is written before this. Each process asks for its `path` and its first event as it opens its file."""
        self._path, self._header, self._pid = path, header, 0

    def open(self) -> Writer:
        """Create this process's file now, and not with its first event."""
        assert self._path, "the journal has not been started"
        if self._writer is None or self._pid != os.getpid():
            self._writer, self._pid = Writer(self._path()), os.getpid()
            if self._header:
                self._writer.write(self._header())
        return self._writer

    def write(self, event: object) -> None:
        if self._path:
            self.open().write(event)

    def once(self, event: object) -> None:
        """Write an event unless this process, or its parent before the fork, has written an equal one."""
        if self._path and event not in self._written:
            self._written.add(event)
            self.write(event)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Nothing is written within, so a probe that fails there raises."""
        path, self._path = self._path, None
        try:
            yield
        finally:
            self._path = path

    def fail(self, error: Exception, function: str) -> None:
        """Record a failure once. It is raised where it cannot be recorded, or it would be taken for a pass."""
        if not self._path:
            raise error
        self.once(self._failure(f"{function}: {type(error).__name__}: {error}"[:_MAX_REASON]))

    def shielded(self, function: Callable[P, R]) -> Callable[P, R | None]:
        """As the function `shielded`, with failures written to this journal."""
        return shielded(function, self.fail)


def shielded(
    function: Callable[P, R], on_failure: OnFailure | None = None, *, without_overrides: bool = False
) -> Callable[P, R | None]:
    """Decorate a probe's function: if it raises, `on_failure` is told and the call returns None.

    - Without `on_failure` the function is a method, and `fail` of its object is told.
    - What a signal handler raises meanwhile is meant for the job, and passes through.
    - If torch has been imported, torch.compile neither compiles the function nor traces it: in compiled code it is
      not called.
    - With `without_overrides`, no `__torch_function__` mode or subclass sees what the function does.
    """
    name = f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', 'probe')}"
    is_tracing: Callable[[], bool] = bool
    no_overrides: Callable[[], AbstractContextManager[Any]] | None = None
    if has_torch := without_overrides or hasattr(sys.modules.get("torch"), "compiler"):
        from instep.torch_compat import dynamo, modes

        is_tracing, no_overrides = dynamo.is_tracing, modes.without_overrides if without_overrides else None

    @functools.wraps(function)
    def shield(*args: P.args, **kwargs: P.kwargs) -> R | None:
        if is_tracing():
            return None
        try:
            if no_overrides is None:
                return function(*args, **kwargs)
            with no_overrides():
                return function(*args, **kwargs)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            (on_failure or args[0].fail)(error, name)  # type: ignore[attr-defined]
            return None

    return dynamo.never_compile(shield) if has_torch else shield


def is_from_signal_handler(error: Exception) -> bool:
    """Python runs a handler inside whatever frame is current, so its exception may surface in a probe."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = (getattr(getattr(handler, "__func__", handler), "__code__", None) for handler in handlers)
    places = {(code.co_filename, code.co_firstlineno) for code in codes if code}  # the code that ran may be rewritten
    raised_in = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return any((code.co_filename, code.co_firstlineno) in places for code in raised_in)
