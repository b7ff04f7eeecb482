"""Wrong usage: one line, and exit status 2."""

import argparse
import os
from pathlib import Path
from typing import NoReturn


class UsageError(Exception):
    """The command cannot start as given."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def output_file(text: str) -> Path:
    """An argparse type for a file to be written, so that a bad path fails before the job rather than after it."""
    path = Path(text).absolute()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write to {text!r}")
    return path
