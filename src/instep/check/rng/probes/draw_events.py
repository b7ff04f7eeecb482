"""Records draws: from which state of which generator, where, and in what part of training."""

import random
from collections import Counter
from collections.abc import Callable, Sized
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import torch

from instep.check import events
from instep.check.probes import draws, journal, nondeterminism, position, timeline
from instep.check.rng.probes import sizes, unseeded_draws
from instep.check.rng.probes.generators import NamedGenerator, Seeded
from instep.check.shorten import loaders
from instep.instrument import user_code
from instep.instrument.probe import Probe
from instep.report.places import Place

_MOST_IN_ALL = 100_000  # draws recorded by one process, which is some ten megabytes
_INIT_FRAMES = 24  # between a draw and the function of `torch.nn.init` that made it, with instep's own


class _Before(NamedTuple):
    stream: str
    place: Place | None
    state: int
    seeded: Seeded
    is_for_iterable: bool


class DrawEventProbe(Probe):
    def __init__(self) -> None:
        super().__init__()
        self._counts: Counter[tuple[Place | None, str]] = Counter()  # since the last batch or backward pass
        self._written = 0
        self._forwards = timeline.ForwardCounter()
        self._pending: dict[tuple[Place | None, str], events.RandomDraw] = {}  # for the sample that is being made
        self._iterables: set[int] = set()
        self._sizes: dict[object, tuple[bool, tuple[int, ...]]] = {}  # by line and shape

    def install(self) -> None:
        self.keep_installed(self._forwards)
        self.keep(
            draws.intercept(self._record),
            position.listen(backward=self._backward),
            loaders.listen(began=self._began, item=self._item, samples=self._reset, delivered=self._reset),
        )

    def _began(self, loader: Any, epochs: Any) -> None:
        if isinstance(loader.dataset, torch.utils.data.IterableDataset):
            self._iterables.add(epochs.number)
        self._reset()

    def _backward(self) -> None:
        for (place, name), count in self._counts.items():
            if count > events.MOST_DRAWS:
                journal.write(events.Tally(place, name, count))
        self._reset()

    def _reset(self, *_: Any) -> None:
        self._counts.clear()
        draws.muted.clear()

    def _record(self, call: draws.DrawCall, proceed: Callable[[], Any]) -> Any:
        # What backward draws is a checkpointed forward pass, replayed on purpose.
        before = (
            None if position.process.in_backward or isinstance(call.owner, random.SystemRandom) else self._before(call)
        )
        result = proceed()
        if before:
            self._after(call, result, before)
        return result

    @journal.shielded
    def _before(self, call: draws.DrawCall) -> _Before | None:
        generator, place, key = NamedGenerator.of(call), position.place(), position.thread.fetching
        name, seeded = generator.name, generator.seeded
        if not seeded.origin.seeded:
            stack = position.stack()
            nondeterminism.suspect("stream", events.GLOBAL_STREAMS[name], stack, key=name)
            if place:
                nondeterminism.suspect("draw", name, stack, key=unseeded_draws.key_of(name, place))
        is_for_iterable = key is not None and key.loader in self._iterables and not position.thread.collating
        self._counts[place, call.name] += not is_for_iterable
        if self._counts[place, call.name] > events.MOST_DRAWS or self._written > _MOST_IN_ALL:
            if call.caller and not key and (position.thread.sampling or not self._forwards.passes):
                draws.muted.add(call.caller)
            return None
        return _Before(name, place, generator.state(), seeded, is_for_iterable)

    @journal.shielded
    def _after(self, call: draws.DrawCall, result: Any, before: _Before) -> None:
        stream, place, state, seeded, is_for_iterable = before
        key = position.thread.fetching
        fresh = key is not None and seeded.during == key
        shape, key = _shape(call, result), key or position.thread.sampling
        if place and shape and not key and (place, shape) not in self._sizes:
            self._sizes[place, shape] = sizes.of_call(place, next(user_code.user_frames()), shape)
        sized = self._sizes.get((place, shape), (False, ()))
        draw = events.RandomDraw(stream, call.name, place, state, shape, seeded.origin, _phase(), key, fresh, 0, *sized)
        if is_for_iterable:
            self._pending[place, call.name] = draw
        else:
            self._write(draw)

    def _item(self, content: int) -> None:
        """An iterable dataset may draw for samples that it leaves to other ranks, so only the last draws count."""
        for site, draw in self._pending.items():
            self._counts[site] += 1
            self._write(msgspec.structs.replace(draw, content=content))
        self._pending.clear()

    def _write(self, draw: events.RandomDraw) -> None:
        self._written += 1
        journal.write(draw)


def _shape(call: draws.DrawCall, result: Any) -> tuple[int, ...]:
    if isinstance(result, tuple) and call.library == "torch":
        result = result[0]
    elif result is None and call.args:  # a shuffle
        result = call.args[0]
    if call.name == "choice" and call.library == "random":
        return ()
    return tuple(result.shape) if hasattr(result, "shape") else (len(result),) if isinstance(result, Sized) else ()


def _phase() -> Any:
    thread = position.thread
    if thread.sampling:
        return "sampler"
    if thread.fetching:
        return "collate" if thread.collating else "sample"
    if any(frame.f_globals.get("__name__") == "torch.nn.init" for frame in islice(user_code.frames(), _INIT_FRAMES)):
        return "weights"
    if not torch.is_grad_enabled():
        return "no_grad"
    return "forward" if thread.depth else "other"
