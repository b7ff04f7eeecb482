"""One line that says what a long command is doing."""

import shutil
import time
from typing import TextIO

_CLEAR = "\r\x1b[K"


class Progress:
    """On a terminal the line is rewritten in place. In a log, each stage is written once, without its details."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._live = file, file.isatty()
        self._began = time.monotonic()
        self._shown = ""
        self._stages: set[str] = set()

    def __call__(self, text: str) -> None:
        if self._live:
            start = f"instep {time.monotonic() - self._began:.0f} s: "
            self._show(_CLEAR + (start + text)[: max(shutil.get_terminal_size().columns - 1, 20)])
        elif (stage := text.partition(": ")[0]) not in self._stages:
            self._stages.add(stage)
            self._show(f"instep: {stage}\n")

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._show(_CLEAR)

    def _show(self, text: str) -> None:
        if text != self._shown:
            self._shown = text
            print(text, end="", file=self._file, flush=True)
