"""The listeners of one probe, by the moment of which they want to hear."""

from collections.abc import Callable
from typing import Any

from instep.instrument.probe import Handle

Listener = Callable[..., object]


class Listeners:
    def __init__(self, *moments: str) -> None:
        self._by_moment: dict[str, list[Listener]] = {moment: [] for moment in moments}

    def add(self, listeners: dict[str, Listener]) -> Handle:
        for moment, listener in listeners.items():
            self._by_moment[moment].append(listener)

        def remove() -> None:
            for moment, listener in listeners.items():
                self._by_moment[moment].remove(listener)

        return Handle(remove)

    def tell(self, moment: str, *args: Any) -> None:
        for listener in self._by_moment[moment]:
            listener(*args)
