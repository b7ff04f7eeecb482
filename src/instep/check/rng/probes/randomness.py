"""Records draws: from which state of which stream, where, and in what part of training."""

import random
from collections import Counter
from collections.abc import Callable, Sized
from itertools import islice
from typing import Any

import msgspec
import torch

from instep.check import events
from instep.check.probes import draws, journal, position, timeline
from instep.check.rng.probes import sizes
from instep.check.rng.probes.streams import Stream
from instep.check.shorten import loaders
from instep.check.unrepeatable.probes import nondeterminism
from instep.instrument import user_code

_MOST_IN_ALL = 100_000

_counts: Counter[Any] = Counter()
_written = 0
_held: dict[object, events.Draw] = {}  # the latest draws of the sample that an iterable dataset is making
_iterables: set[int] = set()
_sizes: dict[object, tuple[bool, tuple[int, ...]]] = {}  # by line and shape


def install() -> None:
    draws.intercept(_record)
    position.listen(backward=_backward)
    loaders.listen(began=_began, item=_item, samples=_progress, delivered=_progress)


def _began(loader: Any, epochs: Any) -> None:
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        _iterables.add(epochs.number)
    _progress()


def _backward() -> None:
    for (place, name), count in _counts.items():
        if count > events.MOST_DRAWS:
            journal.write(events.Tally(place, name, count))
    _progress()


def _progress(*_: Any) -> None:
    _counts.clear()
    draws.muted.clear()


def _record(call: draws.Call, proceed: Callable[[], Any]) -> Any:
    # What backward draws is a checkpointed forward pass, replayed on purpose.
    before = None if position.in_backward or isinstance(call.owner, random.SystemRandom) else _before(call)
    result = proceed()
    if before:
        _after(call, result, *before)
    return result


@journal.guarded
def _before(call: draws.Call) -> tuple[Any, ...] | None:
    stream, place, key = Stream.of(call), position.place(), position.thread.fetching
    seeded = stream.seeded
    if not seeded.origin.seeded:
        nondeterminism.suspect("stream", events.GLOBAL_STREAMS[stream.name], position.stack(), key=stream.name)
    streaming = key is not None and key.loader in _iterables and not position.thread.collating
    _counts[place, call.name] += not streaming
    if _counts[place, call.name] > events.MOST_DRAWS or _written > _MOST_IN_ALL:
        if call.caller and not key and (position.thread.sampling or not timeline.started):
            draws.muted.add(call.caller)
        return None
    return stream.name, place, stream.state(), seeded, streaming


@journal.guarded
def _after(call: draws.Call, result: Any, stream: str, place: Any, state: int, seeded: Any, streaming: bool) -> None:
    key = position.thread.fetching
    fresh = key is not None and seeded.during == key
    shape, key = _shape(call, result), key or position.thread.sampling
    if place and shape and not key and (place, shape) not in _sizes:
        _sizes[place, shape] = sizes.of_call(place, next(user_code.user_frames()), shape)
    origin_of_shape = _sizes.get((place, shape), (False, ()))
    draw = events.Draw(stream, call.name, place, state, shape, seeded.origin, _phase(), key, fresh, 0, *origin_of_shape)
    if streaming:
        _held[place, call.name] = draw
    else:
        _write(draw)


def _item(content: int) -> None:
    """A stream that shards itself by skipping draws for samples that it does not keep, so only the last draws count."""
    for site, draw in _held.items():
        _counts[site] += 1
        _write(msgspec.structs.replace(draw, content=content))
    _held.clear()


def _write(draw: events.Draw) -> None:
    global _written
    _written += 1
    journal.write(draw)


def _shape(call: draws.Call, result: Any) -> tuple[int, ...]:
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
    if any(frame.f_globals.get("__name__") == "torch.nn.init" for frame in islice(user_code.frames(), 24)):
        return "weights"
    if not torch.is_grad_enabled():
        return "no_grad"
    return "forward" if thread.depth else "other"
