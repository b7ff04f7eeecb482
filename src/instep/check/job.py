"""What is to be checked, and how."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from instep.check.sandbox.saved_files import SavedFiles
from instep.report import Kind

TIMEOUT_SECONDS = 600.0


class CannotCheck(ValueError):
    """The check cannot start as it was asked for. The message says what to do."""


@dataclass(frozen=True, kw_only=True)
class CheckJob:
    program: str  # a path, or with `module` a module's name
    arguments: tuple[str, ...] = ()
    module: bool = False
    nproc: int = 2
    skip: frozenset[Kind] = frozenset()
    device: Literal["auto", "cpu", "cuda"] = "auto"
    against: tuple[str, ...] = ()  # arguments added for the one-process reference
    full_size: bool = False  # no model is scaled down
    allow_network: bool = False
    sandbox: bool = True
    resume_with: str | None = None  # arguments that make the script resume, as a shell would split them
    timeout: float = TIMEOUT_SECONDS  # of one launch
    packages: tuple[str, ...] = ()  # installed packages that count as the user's code
    # Where the script starts. A command may have changed all of these on its way there.
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    folder: str = field(default_factory=os.getcwd)
    files: SavedFiles | None = None
    save_in: Path | None = None  # for the files that the first launch leaves, if the command goes on
