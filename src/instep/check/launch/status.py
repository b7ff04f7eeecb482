"""What a check tells its progress display: the question that is being asked, and the launch that runs for it."""

import threading
from collections.abc import Callable

from instep.report import phrases

Progress = Callable[[str], None]


class Status:
    """Each text is a stage, and after ": " what is happening in it."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._thread = progress, threading.current_thread()
        self._stage = self._text = ""

    def begin(self, stage: str) -> None:
        self._stage = self._text = stage
        self._thread = threading.current_thread()
        self._progress(stage)

    def running(self, label: str, steps: int = 0) -> None:
        """A launch on another thread may belong to a later question, so it only keeps the display's clock going."""
        if threading.current_thread() is self._thread:
            self._text = f"{self._stage}: {label}" + f", {phrases.count(steps, 'step')}" * bool(steps)
        self._progress(self._text)
