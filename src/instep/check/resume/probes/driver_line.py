"""Holds a rank at the end of a step, so that the driver can copy the files that a kill would leave."""

import os
import select
import sys
import threading
import time
from pathlib import Path
from types import FrameType

from instep.check.probes import position
from instep.check.resume import events
from instep.check.resume.events import Signal
from instep.instrument import user_code

_PATIENCE_SECONDS = 120  # for the other ranks and the copying; a rank that takes other steps would never come
_WRITER_SECONDS = 20  # a thread that is busy for longer after a save is taken to do something else
_POLL_SECONDS = 0.002
_IDLE_POLLS = 3  # in a row, so that a thread that was just given a task has begun it
_WRITERS = ("torch.distributed.checkpoint", "torch.serialization", "lightning", "deepspeed", "safetensors", "shutil")


class DriverLine:
    def __init__(self, directory: Path, config: events.Config) -> None:
        self._directory, self._last = directory, config.waits_until
        self._lock = threading.Lock()
        self._unrelated: set[int] | None = None  # threads that are busy though nothing is being saved

    def note_save(self) -> None:
        if self._last:
            self._send(Signal.SAVED, 0)

    def wait_after_step(self, steps: int) -> None:
        """Every rank has joined this step's backward pass, so none is saving but in the background."""
        if steps <= self._last:
            self.wait_for_writers()
            self._ask(Signal.STEPPED, steps)
        if steps >= self._last:
            self._last = 0

    def wait_before_writing(self, number: int) -> None:
        if self._last:
            self._ask(Signal.WRITING, number)

    def _send(self, signal: Signal, number: int) -> None:
        pipe = os.open(self._directory / events.TO_DRIVER, os.O_RDWR)
        try:
            os.write(pipe, events.MESSAGE.pack(signal, position.rank(), number))
        finally:
            os.close(pipe)

    def _ask(self, signal: Signal, number: int) -> None:
        with self._lock, open(self._directory / events.TO_RANK.format(position.rank()), "r+b", buffering=0) as answers:
            self._send(signal, number)
            poller = select.poll()
            poller.register(answers, select.POLLIN)
            if poller.poll(_PATIENCE_SECONDS * 1000):
                answers.read(1)
            else:
                self._last = 0

    def wait_for_writers(self) -> None:
        if self._unrelated is None:
            self._unrelated = _busy_threads()
        deadline, idle = time.monotonic() + _WRITER_SECONDS, 0
        while idle < _IDLE_POLLS and any(map(_may_write, threading.enumerate())):
            busy = _busy_threads() - self._unrelated
            idle = 0 if busy else idle + 1
            if time.monotonic() > deadline:
                self._unrelated |= busy
            time.sleep(_POLL_SECONDS)


def _may_write(thread: threading.Thread) -> bool:
    return thread is not threading.current_thread() and not thread.name.startswith("instep")


def _busy_threads() -> set[int]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return {thread for thread, frame in frames.items() if _is_busy(frame)}


def _is_busy(innermost: FrameType) -> bool:
    """It runs the user's code or a writer of checkpoints, and does not wait for its next task."""
    if innermost.f_globals.get("__name__") == "threading" and innermost.f_code.co_name == "wait":
        return False
    return any(
        user_code.is_user_file(frame.f_code.co_filename) or (frame.f_globals.get("__name__") or "").startswith(_WRITERS)
        for frame in user_code.frames(innermost)
    )
