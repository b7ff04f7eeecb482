"""What the processes of a launch tell the driver."""

import contextlib
import os
import time
from pathlib import Path

from msgspec import Struct

from instep.instrument import log
from instep.report.places import Place


class Resumed(Struct, frozen=True, tag=True):
    """A model or an optimizer took its state from a file that was there before the launch."""

    path: str
    place: Place | None


class Refused(Struct, frozen=True, tag=True):
    host: str


class Downloaded(Struct, frozen=True, tag=True):
    path: str


class Mapped(Struct, frozen=True, tag=True):
    """A real file that was to be mapped for writing, and was not copied."""

    path: str


Note = Resumed | Refused | Downloaded | Mapped

_SUFFIX = ".notes"

_writers: dict[int, log.Writer] = {}


def write(folder: str, note: Note) -> None:
    # A note that cannot be written, as for a name that is not UTF-8, must not fail the script.
    with contextlib.suppress(OSError, UnicodeError):
        if os.getpid() not in _writers:
            _writers[os.getpid()] = log.Writer(Path(folder, f"{time.time_ns()}-{os.getpid()}{_SUFFIX}"))
        _writers[os.getpid()].write(note)


def read(folder: str) -> list[Note]:
    """Each note once, however many processes wrote it."""
    paths = sorted(Path(folder).glob(f"*{_SUFFIX}"))
    return list(dict.fromkeys(note for path in paths for note in log.Reader(path, Note)))
