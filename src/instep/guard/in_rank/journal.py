"""This process's line to its watcher. It opens when the process joins a process group."""

import functools
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import get_ident
from typing import ParamSpec, TypeVar

from instep.guard.events import GuardFailed, LogRecord, RankJoined, key
from instep.guard.ring import DIRECTORY_VARIABLE, FAILURE_FILE, CallGate, RankFiles, Ring
from instep.instrument.log import Writer

P = ParamSpec("P")
R = TypeVar("R")

_ENDED_WITHIN = 120.0  # once the gate has closed; only a watcher that died takes longer


class Journal:
    def __init__(self, joined: RankJoined) -> None:
        directory = Path(os.environ[DIRECTORY_VARIABLE])
        self.joined = joined
        self.job = key(joined.job)
        self.thread = get_ident()
        self.ended = False
        self.files = RankFiles(directory / f"{joined.pid}-{time.monotonic_ns()}")
        self.gate = CallGate(directory)
        self.ring = Ring(self.files.ring, create=True)
        os.mkfifo(self.files.snapshot_requests)
        self._log = Writer(self.files.log)
        self.log(joined)

    def log(self, entry: LogRecord) -> None:
        self._log.write(entry)

    def wait_for_watcher(self, seconds: float) -> None:
        """Stand still while the watcher looks. It ends the job if it finds proof; if not, the rank goes on."""
        start = time.monotonic()
        while time.monotonic() - start < (_ENDED_WITHIN if self.gate.closed else seconds):
            if self.ring.released and not self.gate.closed:
                return
            time.sleep(0.005)


current: Journal | None = None
on_change: list[Callable[[Journal | None], None]] = []


def switch(journal: Journal | None) -> None:
    global current
    current = journal
    for listener in on_change:
        listener(journal)


def fail(error: BaseException) -> None:
    """Stop recording. The watcher says so once for all ranks; without a journal this process has to."""
    journal, reason = current, f"{type(error).__name__}: {error}"
    switch(None)
    if journal:
        with suppress(OSError):
            return journal.log(GuardFailed(reason))
        journal.ring.append(-1, 0)  # a code that the watcher cannot read, for when the disk is full
        return
    with suppress(OSError):
        Path(os.environ[DIRECTORY_VARIABLE], FAILURE_FILE).write_text(reason, "utf-8")
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"instep: the guard is off and the job goes on: {reason}", file=sys.stderr)


def shielded(probe: Callable[P, R]) -> Callable[P, R | None]:
    """A failure of the probe turns the guard off, and never reaches the job."""

    @functools.wraps(probe)
    def shield(*args: P.args, **kwargs: P.kwargs) -> R | None:
        try:
            return probe(*args, **kwargs)
        except Exception as error:
            if _is_from_signal_handler(error):
                raise
            fail(error)
            return None

    return shield


def _is_from_signal_handler(error: Exception) -> bool:
    """Python runs a handler inside whatever frame is current, and what it raises is meant for the job."""
    import signal
    import traceback

    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = (getattr(getattr(handler, "__func__", handler), "__code__", None) for handler in handlers)
    places = {(code.co_filename, code.co_firstlineno) for code in codes if code}  # the code that ran has markers
    raised_in = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return any((code.co_filename, code.co_firstlineno) in places for code in raised_in)
