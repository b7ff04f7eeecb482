"""Loads samples in a forked child, so that the script's own dataset and generators are left as they were."""

import fcntl
import os
import signal
from collections.abc import Callable
from contextlib import suppress

import psutil

from instep.check import events
from instep.check.probes import journal

_TIME_LIMIT_SECONDS = 30  # for a child that waits for a lock or a connection of its parent's


def record_in_child(observe: Callable[[], list[events.Event]]) -> str | None:
    """Only the events that it returns are recorded. The result says how the child failed, if it did."""
    offsets = {file.fd: os.lseek(file.fd, 0, os.SEEK_CUR) for file in psutil.Process().open_files()}
    if not (child := journal.lineage.fork_aside()):
        _run(observe)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    for descriptor, offset in offsets.items():  # a fork shares them
        with suppress(OSError):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                os.lseek(descriptor, offset, os.SEEK_SET)
    if status == -signal.SIGALRM:
        return f"took over {_TIME_LIMIT_SECONDS} s"
    return f"ended its process with status {status}" if status else None


def _run(observe: Callable[[], list[events.Event]]) -> None:
    status = 1
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_TIME_LIMIT_SECONDS)
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        with journal.paused():
            observed = observe()
        for event in observed:
            journal.write(event)
        status = 0
    finally:
        os._exit(status)
