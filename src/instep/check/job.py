"""What is to be checked, and how."""

from dataclasses import dataclass
from typing import Literal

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
    full_size: bool = False  # no model is scaled down
    allow_network: bool = False
    sandbox: bool = True
    timeout: float = TIMEOUT_SECONDS  # of one launch
    packages: tuple[str, ...] = ()  # installed packages that count as the user's code
