"""Tells a Python script from a launch command, by the words that the user gave."""

import ast
import os
import re
import shutil
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from instep.check.command import programs

_SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".sbatch", ".slurm")
_SHELLS = ("bash", "sh", "zsh", "dash")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_HEAD_BYTES = 2**20  # of a file, to see what it is


def is_command(word: str) -> bool:
    """Whether a first word names something other than a Python script of the user's."""
    if not os.path.isfile(word):
        return bool(_ASSIGNMENT.match(word) or _first_program(word)) and not (word.endswith(".py") and " " not in word)
    if word.endswith(".py"):
        return False
    is_installed = os.path.dirname(os.path.abspath(word)) == sysconfig.get_path("scripts")
    return is_installed or word.endswith(_SHELL_SUFFIXES) or not _is_python(word)


def executable(words: Sequence[str]) -> list[str]:
    """The command as `exec` takes it. A batch script gets the variables that `sbatch` would give it."""
    first, *rest = words
    if not rest and not os.path.isfile(first) and len(first.split()) > 1:
        return ["bash", "-c", first]
    if _ASSIGNMENT.match(first) and not os.path.isfile(first):
        return ["env", *words]
    if os.path.basename(first) in _SHELLS and rest and _is_batch_script(rest[0]):
        return ["sbatch", *rest]
    if os.path.isfile(first) and (os.sep in first or not _first_program(first)):
        if _is_batch_script(first):
            return ["sbatch", *words]
        if os.access(first, os.X_OK) and _head(first).startswith((b"#!", b"\x7fELF")):
            return [os.path.abspath(first), *rest]
        return ["bash", *words]
    return list(words)


def _first_program(text: str) -> bool:
    name = next(iter(text.split()), "")
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    is_line = name != text and name in ("cd", "source", "export", ".")
    return is_line or name in programs.LAUNCHERS or shutil.which(name, path=path) is not None


def _head(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError:
        return b""


def _is_python(path: str) -> bool:
    if (text := _head(path)).startswith(b"#!"):
        return b"python" in text.partition(b"\n")[0]
    try:
        ast.parse(text)
    except (SyntaxError, ValueError):
        return False
    return True


def _is_batch_script(path: str) -> bool:
    return os.path.isfile(path) and re.search(rb"(?m)^#SBATCH\s", _head(path)) is not None
