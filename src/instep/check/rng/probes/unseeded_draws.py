"""Varies what some lines draw from a global generator that is not seeded, and leaves all other lines their values."""

from collections.abc import Callable
from typing import Any

from instep.check.probes import draws, nondeterminism, position
from instep.check.rng.probes.generators import NamedGenerator
from instep.instrument.probe import Probe
from instep.report.places import Place

_PREFIX = "draw@"


def key_of(stream: str, place: Place) -> str:
    return f"{_PREFIX}{place.site} {stream}"


class UnseededDraws(Probe):
    def __init__(self, varied: frozenset[str]) -> None:
        super().__init__()
        self._keys = {each for each in varied if each.startswith(_PREFIX)}

    def install(self) -> None:
        if self._keys:
            self.keep(draws.intercept(self._draw))

    def _draw(self, call: draws.DrawCall, proceed: Callable[[], Any]) -> Any:
        result = proceed()  # which moves the generator on as far as in the other launches
        generator, place = NamedGenerator.of(call), position.place()
        if not place or (key := key_of(generator.name, place)) not in self._keys or generator.seeded.origin.seeded:
            return result
        with generator.rewound(nondeterminism.entropy(key) >> 32):
            return proceed()
