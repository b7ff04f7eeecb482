"""The files that a rank and its watcher share through memory. What is in them survives SIGKILL and SIGABRT."""

import mmap
import os
from array import array
from pathlib import Path
from threading import get_ident

DIRECTORY_VARIABLE = "INSTEP_GUARD"
FAILURE_FILE = "failure"  # why a rank could not open its journal; empty if the disk is full


def _words(path: Path, create: int = 0) -> memoryview:
    if create:
        try:
            # Written and not sparse: touching a hole on a full disk would kill the rank with SIGBUS.
            path.write_bytes(bytes(8 * create))
        except OSError:
            path.unlink(missing_ok=True)  # the job may need what room there was
            raise
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


class Ring:
    """A rank's latest events, each a code and a value. One process writes and another reads."""

    CAPACITY = 1 << 18
    _COUNT, _RELEASED, _FIRST = range(3)

    def __init__(self, path: Path, create: bool = False) -> None:
        self._words = _words(path, self._FIRST + 2 * self.CAPACITY if create else 0)

    def append(self, code: int, value: int) -> int:
        # No call between the read and the last write, so Python cannot switch threads there.
        words = self._words
        number = words[0]
        at = 2 + 2 * (number & 0x3FFFF)
        words[at] = code
        words[at + 1] = value
        words[0] = number + 1
        return number

    @property
    def count(self) -> int:
        return self._words[self._COUNT]

    def read(self, start: int, stop: int) -> tuple[int, array]:
        """Events `start:stop` as alternating codes and values, less those overwritten; and the first one's number."""
        start = min(max(start, stop - self.CAPACITY, 0), stop)
        events, head = array("q"), start % self.CAPACITY
        for first, last in (head, min(head + stop - start, self.CAPACITY)), (0, head + stop - start - self.CAPACITY):
            if last > first:
                events.frombytes(self._words[self._FIRST + 2 * first : self._FIRST + 2 * last].cast("B"))
        overwritten = min(max(self.count + 1 - self.CAPACITY - start, 0), stop - start)
        return start + overwritten, events[2 * overwritten :]

    def own_since(self, start: int, most: int) -> list[int]:
        """As `read` up to the present, for the process that writes. `most` is far below the capacity."""
        words = self._words
        stop = words[0]
        first, last = 2 + 2 * (max(start, stop - most) & 0x3FFFF), 2 + 2 * (stop & 0x3FFFF)
        return words[first:last].tolist() if first <= last else words[first:].tolist() + words[2:last].tolist()

    @property
    def released(self) -> bool:
        """The watcher has no more need for the rank to put off its exit."""
        return bool(self._words[self._RELEASED])

    def release(self) -> None:
        self._words[self._RELEASED] = 1


class CallGate:
    """Lets the ranks of one launch see that a peer began another collective, before they begin theirs."""

    _SLOTS = 1 << 15

    def __init__(self, directory: Path, create: bool = False) -> None:
        self._words = _words(directory / "gate", 1 + self._SLOTS if create else 0)

    def agrees(self, channel: int, index: int, signature: int) -> bool:
        """A slot is one word, read once: which entry it is for, and what the first rank there issued."""
        slot = 1 + (channel + index) % self._SLOTS
        mine = hash((channel, index)) % (1 << 39) << 24 | signature % 16_777_213
        theirs = self._words[slot]
        if theirs >> 24 == mine >> 24:
            return theirs == mine
        self._words[slot] = mine
        return True

    @property
    def closed(self) -> bool:
        """A hang is proven, and the job is about to be ended."""
        return bool(self._words[0])

    def close(self) -> None:
        self._words[0] = 1


class RankFiles:
    """The names of one rank's files."""

    def __init__(self, stem: Path) -> None:
        self.log = stem.with_suffix(".log")
        self.ring = stem.with_suffix(".ring")
        self.snapshot_requests = stem.with_suffix(".bell")  # a FIFO on which the watcher asks for a snapshot
        self.snapshot = stem.with_suffix(".snapshot")

    def graph(self, slot: int) -> Path:
        return self.log.with_suffix(f".{slot}.graph")

    def graphs(self) -> list[Path]:
        return list(self.log.parent.glob(f"{self.log.stem}.*.graph"))

    @staticmethod
    def replace(path: Path, content: bytes) -> None:
        draft = path.with_name(f"{path.name}~{get_ident()}")  # two threads may write a snapshot at once
        draft.write_bytes(content)
        os.replace(draft, path)
