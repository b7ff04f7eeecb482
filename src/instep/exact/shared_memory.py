"""Memory that all ranks of one host map, and an all-gather through it."""

import fcntl
import mmap
import os
import secrets
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import Any

FOLDER = "/dev/shm"
_SPIN_SECONDS = 0.003  # most waits are shorter, and a sleep would lengthen them
_POLL_SECONDS = 0.1  # after this gloo's barrier takes over, which notices a rank that died
_CACHE_LINE = 64  # bytes; each rank's counter has one to itself

Collect = Callable[[Any], list[Any]]  # every rank's value, on every rank


class Segment:
    """One file with a region for each rank. It has no name once all have mapped it, so nothing outlives the job."""

    def __init__(self, file: int, starts: list[int]) -> None:
        self.memory = mmap.mmap(file, starts[-1])
        self.starts = starts
        self._file = os.dup(file)
        weakref.finalize(self, os.close, self._file)

    @classmethod
    def open(cls, sizes: list[int], rank: int, collect: Collect) -> "Segment | None":
        """All ranks call this together. None, on all of them, if they are on several hosts or there is no room."""
        starts = [0, *accumulate(max(-(-size // mmap.PAGESIZE), 1) * mmap.PAGESIZE for size in sizes)]
        path = _create(starts[-1]) if rank == 0 else None
        try:
            named = collect(path)[0]
            segment = cls._attach(named, starts, rank) if named else None
            return segment if all(collect(segment is not None)) else None
        finally:
            if path:
                os.unlink(path)

    @classmethod
    def _attach(cls, path: str, starts: list[int], rank: int) -> "Segment | None":
        with suppress(OSError), open(path, "r+b") as file:
            # Reserved now, or a full disk would be a SIGBUS later. By each rank, so that its pages are near its cores.
            os.posix_fallocate(file.fileno(), starts[rank], starts[rank + 1] - starts[rank])
            return cls(file.fileno(), starts)
        return None

    def __enter__(self) -> None:
        """Lock it. That is also a memory fence, which Python has no other way to ask for."""
        fcntl.lockf(self._file, fcntl.LOCK_EX)

    def __exit__(self, *error: object) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN)


def _create(size: int) -> str | None:
    path = os.path.join(FOLDER, f"instep-{secrets.token_hex(16)}")
    with suppress(OSError):
        room = os.statvfs(FOLDER)
        if size <= room.f_bavail * room.f_frsize // 2:  # loader workers need the other half
            file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            os.ftruncate(file, size)
            os.close(file)
            return path
    return None


class SharedAllGather:
    """An all-gather of one row from each rank. Calls use two tables in turn, so a fast rank overwrites nothing."""

    @staticmethod
    def bytes_needed(ranks: int, width: int) -> int:
        return (ranks + 2) * _CACHE_LINE + 2 * ranks * width

    def __init__(self, segment: Segment, rank: int, ranks: int, width: int, barrier: Callable[[], object]) -> None:
        """`barrier` takes over long waits, since it sleeps, times out and notices a rank that died."""
        self._segment, self._rank, self._barrier = segment, rank, barrier
        counters = memoryview(segment.memory)[: (ranks + 2) * _CACHE_LINE].cast("q")[:: _CACHE_LINE // 8]
        self._arrived, self._given_up = counters[:ranks], counters[ranks:]
        starts = range((ranks + 2) * _CACHE_LINE, self.bytes_needed(ranks, width), width)
        self._tables = starts[:ranks], starts[ranks:]
        self._round = 0

    def gather(self, row: bytes) -> list[bytes]:
        """As much of each rank's row as this one is long."""
        self._round = number = self._round + 1
        memory, starts = self._segment.memory, self._tables[number % 2]
        memory[starts[self._rank] : starts[self._rank] + len(row)] = row
        with self._segment:
            self._arrived[self._rank] = number
        self._wait(number)
        with self._segment:
            # Under the lock, nobody gives up once all have arrived. So either all ranks enter the barrier or none.
            if min(self._arrived) < number:
                self._given_up[number % 2] = number
            slow = self._given_up[number % 2] == number
        if slow:
            self._barrier()
        return [memory[start : start + len(row)] for start in starts]

    def _wait(self, number: int) -> None:
        start = time.monotonic()
        while min(self._arrived) < number and (waited := time.monotonic() - start) < _POLL_SECONDS:
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(waited / 100)
