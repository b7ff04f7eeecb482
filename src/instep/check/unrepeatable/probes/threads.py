"""The order of threads cannot be fixed, but delaying every other one shows a race."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count

import psutil

from instep.check.probes import nondeterminism, position
from instep.instrument import user_code
from instep.instrument.probe import Probe

_HEAD_START_SECONDS = 0.03  # several times the 5 ms after which Python switches threads
_POLL_SECONDS = 0.002


class ThreadProbe(Probe):
    def __init__(self) -> None:
        super().__init__()
        self._numbers = count()

    def install(self) -> None:
        self.wrap(threading.Thread, "start", self._start)

    def _start(self, original: Callable[..., None], thread: threading.Thread) -> None:
        caller = user_code.calling_frame().f_code.co_filename
        if user_code.is_user_file(caller) or (caller.endswith("futures/thread.py") and position.place()):
            key = nondeterminism.suspect("thread", "a thread", position.stack())
            if nondeterminism.sources.variation.varies(key) and next(self._numbers) % 2 == 0:
                run = thread.run
                thread.run = lambda: (_give_a_head_start(), run())  # type: ignore[method-assign,assignment,func-returns-value]
        original(thread)


def _give_a_head_start() -> None:
    """To the other threads. On a busy machine it lasts until they have had that much CPU time, or all wait."""
    began = time.process_time()
    time.sleep(_HEAD_START_SECONDS)
    while time.process_time() - began < _HEAD_START_SECONDS and _another_thread_can_run():
        time.sleep(_POLL_SECONDS)


def _another_thread_can_run() -> bool:
    for thread in threading.enumerate():
        with suppress(psutil.Error):
            is_other = thread.native_id and thread is not threading.current_thread()
            if is_other and psutil.Process(thread.native_id).status() == psutil.STATUS_RUNNING:
                return True
    return False
