"""What a resumed script held when it entered each loop, which tells its setup from the top of its first epoch.

Nothing of instep's is called at that moment, so the script is traced as by a debugger. That happens only for a resume
that needs it, and ends before the first step.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

from instep.library import control_flow
from instep.library.control_flow import LoopStatement
from instep.library.generators import is_scripts
from instep.torch_compat import dynamo

_MOST_EVENTS = 1 << 21  # calls and lines, which take a second or two; a longer setup goes on untraced
_MOST_LOOPS = 256  # each of which is observed in some milliseconds


class LoopEntries:
    def __init__(self) -> None:
        self._observers: dict[str, tuple[Callable[[], Any], dict[LoopStatement, Any]]] = {}
        self._events = 0

    def watch(self, name: str, observe: Callable[[], Any]) -> None:
        """From now on, in the place of earlier observations of that name."""
        if not self._is_tracing():
            if sys.gettrace() is not None:  # a debugger's
                return
            self._observers, self._events = {}, 0
            sys.settrace(self._on_call)
            for frame in control_flow.frames():
                frame.f_trace = self._on_call(frame, "call", None)
        self._observers[name] = observe, {}
        self._observe()

    def at(self, name: str, loop: LoopStatement) -> Any:
        """None if the entry was not seen."""
        return self._observers[name][1].get(loop) if name in self._observers else None

    def stop(self) -> None:
        self._observers = {}
        self._stop_tracing()

    def _is_tracing(self) -> bool:
        return bool(sys.gettrace() == self._on_call)

    def _stop_tracing(self) -> None:
        if self._is_tracing():
            sys.settrace(None)
            for frame in control_flow.frames():
                frame.f_trace = None

    @dynamo.never_compile
    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        self._count()
        return partial(self._on_line, set()) if is_scripts(frame.f_code, frame.f_globals) else None

    @dynamo.never_compile
    def _on_line(self, seen: set[int], frame: FrameType, event: str, argument: object) -> None:
        self._count()
        if event == "line" and frame.f_lasti not in seen and control_flow.is_in_loop(frame.f_code, frame.f_lasti):
            seen.add(frame.f_lasti)
            try:
                self._observe()
            finally:
                # Before Python 3.13 this table is copied into the frame after a trace function, so it must be whole.
                _ = frame.f_locals

    def _count(self) -> None:
        self._events += 1
        if self._events > _MOST_EVENTS:
            self._stop_tracing()

    def _observe(self) -> None:
        with suppress(Exception):  # an odd script must not fail here
            loops = control_flow.loops_around(control_flow.stack())
            for observe, entries in self._observers.values():
                if len(entries) < _MOST_LOOPS and (new := [each for each in loops if each not in entries]):
                    entries |= dict.fromkeys(new)  # unknown, if observing fails
                    entries |= dict.fromkeys(new, observe())
