"""Gives every sample of a stream the same augmentation, so that copies of one sample come out equal."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from instep.check.probes import draws, position
from instep.check.rng.probes.generators import NamedGenerator
from instep.check.shorten import loaders
from instep.instrument.probe import Probe

_TRIES = 64  # a loop that draws until it likes the value gets another after this many


class FrozenAugmentation(Probe):
    def __init__(self, sites: frozenset[str]) -> None:
        """`sites` are the lines that draw for each sample."""
        super().__init__()
        self._sites = sites
        self._counts: Counter[str] = Counter()  # for the sample that is being made

    def install(self) -> None:
        self.keep(draws.intercept(self._draw), loaders.listen(item=lambda digest: self._counts.clear()))

    def _draw(self, call: draws.DrawCall, proceed: Callable[[], Any]) -> Any:
        place = position.place() if position.thread.fetching and not position.thread.collating else None
        if not place or place.site not in self._sites:
            return proceed()
        self._counts[place.site] += 1
        with NamedGenerator.of(call).rewound(self._counts[place.site] // _TRIES):
            return proceed()
