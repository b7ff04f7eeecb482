"""A place in source code, as records hold it."""

import os

from msgspec import Struct


class Place(Struct, frozen=True, array_like=True):
    """It carries its line's text, so that a report needs no source file."""

    file: str
    line: int
    function: str = ""
    source: str = ""
    columns: tuple[int, int] | None = None  # the characters of `source` that were running

    @property
    def running(self) -> str:
        return self.source[slice(*self.columns or (None,))]

    @property
    def site(self) -> str:
        return f"{self.file}:{self.line}"


def line(place: Place | None) -> str:
    """Its file, from the current folder, and its line number, for a sentence."""
    return f"{place.file.removeprefix(os.getcwd() + os.sep)}:{place.line}" if place else "an unknown line"


def char_columns(source: str, start: int, end: int | None) -> tuple[int, int]:
    """Python counts columns in UTF-8 bytes. An `end` of None is the end of the line."""
    encoded = source.encode()
    return len(encoded[:start].decode(errors="ignore")), len(encoded[:end].decode(errors="ignore"))
