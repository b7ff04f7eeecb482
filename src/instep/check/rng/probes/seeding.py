"""Records how generators are seeded, and supplies repeatable entropy to those that are not."""

import os
import random
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.random import bit_generator

from instep.check import events
from instep.check.probes import contents, draws, journal, nondeterminism, position
from instep.check.rng.probes import generators
from instep.check.rng.probes.generators import NamedGenerator, unobserved
from instep.instrument import user_code
from instep.instrument.probe import Handle, Probe

_MOST_SEEDINGS = 8  # recorded for one line; a seed that varies between runs does so within these

_seedings: Counter[str] = Counter()  # by line


class SeedingProbe(Probe):
    def __init__(self) -> None:
        super().__init__()
        # By line: the state that it last set, and the seeding that led to it.
        self._restored: dict[object, tuple[int, int]] = {}

    def install(self) -> None:
        self.wrap(bit_generator, "randbits", lambda original, bits: _entropy("a numpy generator without a seed"))
        self.wrap(random, "_urandom", partial(_system_bytes, "random.SystemRandom"))
        self.wrap(os, "urandom", partial(_system_bytes, "a value from os.urandom or uuid4"))
        self.wrap(random.Random, "seed", _seed_random)
        self.replace(random, "seed", draws.GLOBAL_RANDOM.seed)
        self.wrap(np.random, "seed", _seed_numpy)
        setters = {"torch": (torch, "set_rng_state"), "cuda": (torch.cuda, "set_rng_state")}
        setters |= {"numpy": (np.random, "set_state"), "random": (random, "setstate")}
        for generator, (module, name) in setters.items():
            self.wrap(module, name, partial(self._restore, generator))
        draws.on_generator.append(_numpy_generator_made)
        self.keep(Handle(partial(draws.on_generator.remove, _numpy_generator_made)))
        for owner in (torch, torch.random):
            self.wrap(owner, "manual_seed", partial(_seed_torch, "torch"))
            self.wrap(owner, "seed", _reseed_torch)
        for name in ("manual_seed", "manual_seed_all"):
            self.wrap(torch.cuda, name, partial(_seed_torch, "cuda"))
        self.replace(torch, "Generator", _generator_class(torch.Generator))
        _start_unseeded(*generators.GLOBAL)
        os.register_at_fork(after_in_child=self._in_child)

    def _in_child(self) -> None:
        """Python itself reseeds `random` in a forked child."""
        if _numpy_generator_made in draws.on_generator:  # a handler of forks cannot be removed with the probe
            _start_unseeded("random")

    def _restore(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if _called_by_user():
            self._note_restored(NamedGenerator.named(name), contents.digest_of((args, kwargs)))
        return result

    @journal.shielded
    def _note_restored(self, named: NamedGenerator, state: int) -> None:
        seeded, place = named.seeded, position.place()
        if self._restored.get(place) == (state, seeded.serial) or seeded is generators.UNKNOWN:
            marked = replace(seeded, origin=events.Origin(seeded.origin.stack, seeded.origin.seeded, place))
            named.note(marked, named.generator.initial_seed() if named.generator else 0)
        self._restored[place] = state, seeded.serial


def _start_unseeded(*names: str) -> None:
    seeders: dict[str, Callable[[int], Any]] = {
        "torch": torch.default_generator.manual_seed,
        "cuda": torch.cuda.manual_seed_all,
        "numpy": np.random.seed,
        "random": random.seed,
    }
    for name in names:
        seed = nondeterminism.entropy(name) >> 32
        unobserved(seeders[name], seed)
        NamedGenerator(name, None).note(generators.UNSEEDED, seed if name in ("torch", "cuda") else 0)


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


def _observe(stream: str, seed: Any) -> tuple[generators.Seeded, Any]:
    """Record a seeding, and return the seed to use."""
    seeded = generators.seedings.here()
    site = nondeterminism.site(seeded.origin.stack)
    _seedings[site] += 1
    if site in nondeterminism.sources.variation.fixed_seeds:
        seed = _seedings[site]
    if site and _seedings[site] <= _MOST_SEEDINGS:
        journal.write(events.Seeding(site, stream, seeded.origin.stack, contents.digest_of(seed)))
    return seeded, seed


def _seed_random(original: Callable[..., None], generator: Any, a: Any = None, version: int = 2) -> None:
    if generators.thread.is_unobserved or (a is None and _is_for_tempfile()):
        return original(generator, a, version)
    name = "random" if generator is draws.GLOBAL_RANDOM else "random generator"
    seeded, seed = (
        _observe(name, a) if a is not None else (generators.seedings.here(), _entropy("`random` without a seed"))
    )
    original(generator, seed, version)
    NamedGenerator(name, generator).note(seeded)


def _is_for_tempfile() -> bool:
    return any(frame.f_globals.get("__name__") == "tempfile" for frame in user_code.frames())


def _seed_numpy(original: Callable[..., None], seed: Any = None) -> None:
    if not generators.thread.is_unobserved:
        seeded, seed = _observe("numpy", seed) if seed is not None else (generators.seedings.here(), None)
        NamedGenerator("numpy", None).note(seeded)
    original(seed)


def _numpy_generator_made(generator: Any) -> None:
    stream = NamedGenerator("numpy generator", generator)
    seeded, seed = _observe(stream.name, state := stream.state())
    if seed != state:
        stream.rewind()
    stream.note(seeded)


def _seed_torch(name: str, original: Callable[..., Any], seed: Any) -> Any:
    if generators.thread.is_unobserved:
        return original(seed)
    seeded, seed = _observe(name, seed)
    result = unobserved(original, seed)
    for each in {name, "cuda"}:
        NamedGenerator(each, None).note(seeded, int(seed))
    return result


def _reseed_torch(original: Callable[[], int]) -> int:
    seed, seeded = _entropy("torch.seed()"), generators.seedings.here()
    unobserved(torch.manual_seed, seed)
    for name in ("torch", "cuda"):
        NamedGenerator(name, None).note(seeded, seed)
    return seed


@cache
def _observed_class(base: Any) -> Any:
    def manual_seed(generator: Any, seed: int) -> Any:
        if not generators.thread.is_unobserved:
            seeded, seed = _observe("torch generator", seed)
            NamedGenerator("torch generator", generator).note(seeded, int(seed))
        return base.manual_seed(generator, seed)

    def reseed(generator: Any) -> int:
        seed = _entropy("Generator.seed()")
        NamedGenerator("torch generator", generator).note(generators.seedings.here(), seed)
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
            if not issubclass(type(made), cls):  # a simulated GPU's
                made.__class__ = _observed_class(made.__class__)
            # Until it is seeded it has torch's fixed default seed, the same in every process.
            NamedGenerator("torch generator", made).note(generators.seedings.here(), made.initial_seed())
            return made

    Generator.__module__, Generator.__qualname__ = "torch", "Generator"
    return Generator
