"""Makes some lines draw the same values on every rank, to see whether their draws are why copies diverge."""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from instep.check.probes import draws, position
from instep.check.rng.probes.generators import NamedGenerator
from instep.instrument.probe import Probe


class SharedDraws(Probe):
    def __init__(self, calls: Iterable[Iterable[str]]) -> None:
        """Each call is a line, and the name of what it draws with."""
        super().__init__()
        self._calls = {tuple(each) for each in calls}
        self._counts: Counter[tuple[str, str]] = Counter()

    def install(self) -> None:
        self.keep(draws.intercept(self._draw))

    def _draw(self, call: draws.DrawCall, proceed: Callable[[], Any]) -> Any:
        place = None if position.thread.fetching else position.place()
        if not place or (key := (place.site, call.name)) not in self._calls:
            return proceed()
        self._counts[key] += 1
        with NamedGenerator.of(call).rewound(self._counts[key]):
            return proceed()


def install(settings: dict[str, Any], directory: Path) -> None:
    SharedDraws(settings["calls"]).install()
