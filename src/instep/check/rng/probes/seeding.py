"""Sees streams being seeded, and stands in for the entropy of those that are not."""

import os
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.random import bit_generator

from instep.check import events
from instep.check.probes import contents, draws, journal, position
from instep.check.rng.probes import streams
from instep.check.rng.probes.streams import Stream
from instep.check.unrepeatable.probes import nondeterminism
from instep.instrument import user_code
from instep.torch_compat import patch

_MOST_SEEDINGS = 8  # recorded for one line

_seedings: Counter[str] = Counter()
_restored: dict[object, tuple[int, int]] = {}  # by line: the state that it last set, and the seeding that led to it


class _Thread(threading.local):
    unobserved = False


_thread = _Thread()


def install() -> None:
    patch.wrap(bit_generator, "randbits", lambda original, bits: _entropy("a numpy generator without a seed"))
    patch.wrap(random, "_urandom", partial(_system_bytes, "random.SystemRandom"))
    patch.wrap(os, "urandom", partial(_system_bytes, "a value from os.urandom or uuid4"))
    patch.wrap(random.Random, "seed", _seed_random)
    patch.replace(random, "seed", draws.GLOBAL_RANDOM.seed)
    patch.wrap(np.random, "seed", _seed_numpy)
    setters = {"torch": (torch, "set_rng_state"), "cuda": (torch.cuda, "set_rng_state")}
    setters |= {"numpy": (np.random, "set_state"), "random": (random, "setstate")}
    for stream, (module, name) in setters.items():
        patch.wrap(module, name, partial(_restore, stream))
    draws.on_generator.append(_numpy_generator_made)
    for owner in (torch, torch.random):
        patch.wrap(owner, "manual_seed", partial(_seed_torch, "torch"))
        patch.wrap(owner, "seed", _reseed_torch)
    for name in ("manual_seed", "manual_seed_all"):
        patch.wrap(torch.cuda, name, partial(_seed_torch, "cuda"))
    patch.replace(torch, "Generator", _generator_class(torch.Generator))
    start_unseeded(*streams.GLOBAL)
    # Python itself reseeds `random` in a forked child.
    os.register_at_fork(after_in_child=lambda: start_unseeded("random"))


def start_unseeded(*names: str) -> None:
    seeders: dict[str, Callable[[int], Any]] = {
        "torch": torch.default_generator.manual_seed,
        "cuda": torch.cuda.manual_seed_all,
        "numpy": np.random.seed,
        "random": random.seed,
    }
    for name in names:
        seed = nondeterminism.entropy(name) >> 32
        unobserved(seeders[name], seed)
        Stream(name, None).note(streams.UNSEEDED, seed if name in ("torch", "cuda") else 0)


def unobserved(function: Callable[..., Any], *args: Any) -> Any:
    before, _thread.unobserved = _thread.unobserved, True
    try:
        return function(*args)
    finally:
        _thread.unobserved = before


def _entropy(what: str) -> int:
    return nondeterminism.entropy(nondeterminism.suspect("entropy", what, position.stack()))


def _called_by_user() -> bool:
    """Whether the user's code asked through `random` or `uuid` alone, and so not for a file name or a secret."""
    for frame in user_code.frames(sys._getframe(1)):
        if frame.f_globals.get("__name__") not in ("random", "uuid") and not user_code.is_own_file(
            frame.f_code.co_filename
        ):
            return user_code.is_user_file(frame.f_code.co_filename)
    return False


def _system_bytes(what: str, original: Callable[[int], bytes], size: int) -> bytes:
    if not _called_by_user():
        return original(size)
    words = (_entropy(what).to_bytes(8) for _ in range(0, size, 8))
    return b"".join(words)[:size]


def _observe(stream: str, seed: Any) -> tuple[streams.Seeded, Any]:
    """Record a seeding, and return the seed to use."""
    seeded = streams.seeded_here()
    site = nondeterminism.site(seeded.origin.stack)
    _seedings[site] += 1
    if site in nondeterminism.variation.fixed_seeds:
        seed = _seedings[site]
    if site and _seedings[site] <= _MOST_SEEDINGS:
        journal.write(events.Seeding(site, stream, seeded.origin.stack, contents.digest_of(seed)))
    return seeded, seed


def _seed_random(original: Callable[..., None], generator: Any, a: Any = None, version: int = 2) -> None:
    if _thread.unobserved or (a is None and _is_for_tempfile()):
        return original(generator, a, version)
    name = "random" if generator is draws.GLOBAL_RANDOM else "random generator"
    seeded, seed = _observe(name, a) if a is not None else (streams.seeded_here(), _entropy("`random` without a seed"))
    original(generator, seed, version)
    Stream(name, generator).note(seeded)


def _is_for_tempfile() -> bool:
    return any(frame.f_globals.get("__name__") == "tempfile" for frame in user_code.frames())


def _seed_numpy(original: Callable[..., None], seed: Any = None) -> None:
    if not _thread.unobserved:
        seeded, seed = _observe("numpy", seed) if seed is not None else (streams.seeded_here(), None)
        Stream("numpy", None).note(seeded)
    original(seed)


def _numpy_generator_made(generator: Any) -> None:
    stream = Stream("numpy generator", generator)
    seeded, seed = _observe(stream.name, state := stream.state())
    if seed != state:
        stream.rewind(unobserved)
    stream.note(seeded)


def _seed_torch(name: str, original: Callable[..., Any], seed: Any) -> Any:
    if _thread.unobserved:
        return original(seed)
    seeded, seed = _observe(name, seed)
    result = unobserved(original, seed)
    for each in {name, "cuda"}:
        Stream(each, None).note(seeded, int(seed))
    return result


def _restore(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if _called_by_user():
        _note_restored(Stream.named(name), contents.digest_of((args, kwargs)))
    return result


@journal.guarded
def _note_restored(stream: Stream, state: int) -> None:
    seeded, place = stream.seeded, position.place()
    if _restored.get(place) == (state, seeded.serial) or seeded is streams.UNKNOWN:
        marked = replace(seeded, origin=events.Origin(seeded.origin.stack, seeded.origin.seeded, place))
        stream.note(marked, stream.generator.initial_seed() if stream.generator else 0)
    _restored[place] = state, seeded.serial


def _reseed_torch(original: Callable[[], int]) -> int:
    seed, seeded = _entropy("torch.seed()"), streams.seeded_here()
    unobserved(torch.manual_seed, seed)
    for name in ("torch", "cuda"):
        Stream(name, None).note(seeded, seed)
    return seed


@cache
def _observed_class(base: Any) -> Any:
    def manual_seed(generator: Any, seed: int) -> Any:
        if not _thread.unobserved:
            seeded, seed = _observe("torch generator", seed)
            Stream("torch generator", generator).note(seeded, int(seed))
        return base.manual_seed(generator, seed)

    def reseed(generator: Any) -> int:
        seed = _entropy("Generator.seed()")
        Stream("torch generator", generator).note(streams.seeded_here(), seed)
        base.manual_seed(generator, seed)
        return seed

    return type(base)("Generator", (base,), {"manual_seed": manual_seed, "seed": reseed, "__module__": "torch"})


def _generator_class(base: Any) -> type:
    """torch's class cannot be changed, so scripts get a subclass that passes for the class itself."""

    class Meta(type(base)):  # type: ignore[misc]
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, base) if cls is Generator else type.__instancecheck__(cls, value)

    class Generator(_observed_class(base), metaclass=Meta):  # type: ignore[misc]
        def __new__(cls, device: Any = "cpu") -> Any:
            made = base.__new__(cls, device)
            if not issubclass(type(made), cls):  # a pretend device's
                made.__class__ = _observed_class(made.__class__)
            # Until it is seeded it has torch's fixed default seed, the same in every process.
            Stream("torch generator", made).note(streams.seeded_here(), made.initial_seed())
            return made

    Generator.__module__, Generator.__qualname__ = "torch", "Generator"
    return Generator
