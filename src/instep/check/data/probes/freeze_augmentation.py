"""Gives every sample of a stream the same augmentation, so that copies of one sample come out equal."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from instep.check.probes import draws, position
from instep.check.rng.probes import seeding
from instep.check.rng.probes.streams import Stream
from instep.check.shorten import loaders

_TRIES = 64  # a loop that draws until it likes the value gets another after this many

_counts: Counter[str] = Counter()  # for the sample that is being made


def install(sites: frozenset[str]) -> None:
    if sites:
        draws.intercept(partial(_draw, sites))
        loaders.listen(item=lambda digest: _counts.clear())


def _draw(sites: frozenset[str], call: draws.Call, proceed: Callable[[], Any]) -> Any:
    place = position.place() if position.thread.fetching and not position.thread.collating else None
    if not place or place.site not in sites:
        return proceed()
    stream = Stream.of(call)
    restore = stream.saved()  # other lines shuffle by the same stream
    _counts[place.site] += 1
    stream.rewind(seeding.unobserved, _counts[place.site] // _TRIES)
    try:
        return proceed()
    finally:
        restore()
