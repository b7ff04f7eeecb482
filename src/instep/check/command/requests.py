"""What a Python process of the command asks the driver. It goes through files, which every sandbox can share."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

POLL_SECONDS = 0.01
# For a step's children: when it began, and the process that ends it. With 0 for that, the child is the step itself.
STEP = "INSTEP_STEP"

Reason = Literal[
    "started",  # the process has done nothing yet
    "launches",  # a launcher would start its ranks, and no code of the user's waits for it to return
    "launches for a script",
    "may train",  # it makes a parameter, an optimizer, a process group or its own ranks
    "trains",
    "crashed",
]


class CommandSettings(Struct, frozen=True, kw_only=True):
    """What the driver tells every process of the command."""

    words: list[str]
    environment: dict[str, str]  # of the command as it starts
    sandbox: dict[str, str]  # variables that every Python process must have
    devices: int


class Launcher(Struct, frozen=True):
    name: str
    processes: int  # on all nodes together; 0 if that is not known
    nodes: int


class Program(Struct, frozen=True, kw_only=True):
    """A Python program that the command runs, or that a launcher would run on each rank."""

    began: int  # in nanoseconds, which also tells steps apart
    program: str  # empty for code that is in no file, as with `python -c`
    module: bool
    arguments: tuple[str, ...]
    environment: dict[str, str]
    folder: str
    launcher: Launcher | None

    @property
    def name(self) -> str:
        """Without the arguments, since reports are sent around and arguments may hold secrets."""
        return f"-m {self.program}" if self.module else os.path.basename(self.program) or "python -c"


class ProgramRequest(Struct, frozen=True):
    reason: Reason
    step: Program
    pid: int


def write(path: Path, value: Struct) -> None:
    """With `json`, which can hold a name that is not UTF-8."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(msgspec.to_builtins(value)))
    partial.rename(path)


def read_settings(folder: Path) -> CommandSettings:
    return msgspec.convert(json.loads((folder / "settings.json").read_text()), CommandSettings)


def ask(folder: Path, reason: Reason, step: Program) -> bool:
    """Whether the step is to go on. If not, the driver has dealt with it, and it is to end as if it had succeeded."""
    path = folder / f"{time.time_ns()}-{os.getpid()}.request"
    write(path, ProgramRequest(reason, step, os.getpid()))
    while not (answers := [each for each in (True, False) if path.with_suffix(f".{each}").exists()]):
        time.sleep(POLL_SECONDS)
    return answers[0]


def pending(folder: Path) -> Iterator[tuple[Path, ProgramRequest]]:
    for path in sorted(folder.glob("*.request")):
        with suppress(FileNotFoundError):
            yield path, msgspec.convert(json.loads(path.read_text()), ProgramRequest)


def answer(path: Path, goes_on: bool) -> None:
    path.rename(path.with_suffix(f".{goes_on}"))
