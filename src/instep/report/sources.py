"""The user's source files, for comments and context. A file that no longer has the blamed line is not used."""

import os
import tokenize
from functools import lru_cache

from msgspec.structs import replace

from instep.report.model import Location, Report

_CONTEXT = 3
_LARGEST = 20 << 20


def lines_of(location: Location) -> list[str]:
    """All lines of the location's file, or none."""
    try:
        status = os.stat(location.file)
        usable = 0 < status.st_size <= _LARGEST
        lines = _read(os.path.abspath(location.file), status.st_mtime_ns, status.st_size) if usable else []
    except (OSError, SyntaxError, ValueError):
        return []
    if not 0 < location.line <= len(lines) or location.source.rstrip() not in ("", lines[location.line - 1]):
        return []
    return lines


def add_context(report: Report) -> None:
    for finding in report.findings:
        finding.locations = [_in_context(location) for location in finding.locations]


def _in_context(location: Location) -> Location:
    if not (lines := lines_of(location)):
        return location
    index = location.line - 1
    before, after = lines[max(index - _CONTEXT, 0) : index], lines[index + 1 : index + 1 + _CONTEXT]
    return replace(location, source=lines[index], before=tuple(before), after=tuple(after))


@lru_cache(maxsize=32)
def _read(path: str, modified: int, size: int) -> list[str]:
    with tokenize.open(path) as file:
        return [line.rstrip() for line in file]
