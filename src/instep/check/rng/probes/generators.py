"""The generator that a draw uses: its name, its state, and how it was seeded."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from instep.check.events import BatchKey, Origin
from instep.check.probes import draws, position
from instep.instrument import fake_device, user_code
from instep.library import generator_state
from instep.report.places import Place
from instep.torch_compat import kernels

GLOBAL = ("torch", "cuda", "numpy", "random")
_TORCH_NAMES = {"cpu": "torch", "cuda": "cuda", "own": "torch generator"}
_MOST_SEEDS = 4096  # that are remembered before those of single samples are forgotten
_SEEDING_FRAMES = 3  # enough to pass a helper that seeds, and its caller
_ATTRIBUTE = "_instep_seeding"


@dataclass(frozen=True)
class Seeded:
    """One seeding of a generator."""

    origin: Origin
    during: BatchKey | None = None  # the batch that was being loaded
    serial: int = 0  # how many seedings the process had made, with this one


UNSEEDED = Seeded(Origin((), seeded=False))
UNKNOWN = Seeded(Origin((), seeded=True))


class _SeedingThread(threading.local):
    is_unobserved = False


class SeedRegistry:
    """How this process's generators were seeded. torch's and the global ones cannot hold that themselves."""

    def __init__(self) -> None:
        self.count = 0
        self._everything: tuple[Place, ...] = ()  # where the script last called Lightning's `seed_everything`
        # A torch generator keeps its seed when its state is saved and restored, so `fork_rng` leaves its origin right.
        self.by_seed: dict[tuple[object, int], Seeded] = {}

    def here(self) -> Seeded:
        self.count += 1
        return Seeded(Origin(self._source(), seeded=True), position.thread.fetching, self.count)

    def _source(self) -> tuple[Place, ...]:
        """Lightning repeats the script's `seed_everything` as each of its stages begins."""
        stack, frames = position.stack(_SEEDING_FRAMES), user_code.library_frames(sys._getframe(1))
        called = {each.f_code.co_name for each in frames if "lightning" in (each.f_globals.get("__name__") or "")}
        if "reset_seed" in called:
            return self._everything or stack
        if "seed_everything" in called:
            self._everything = stack
        return stack

    def add(self, identity: object, seed: int, seeded: Seeded) -> None:
        if len(self.by_seed) > _MOST_SEEDS:
            self.by_seed = {key: each for key, each in self.by_seed.items() if not (each.during and key[1])}
        self.by_seed[identity, seed % (1 << 64)] = seeded


seedings = SeedRegistry()
thread = _SeedingThread()


def unobserved(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function without it counting as a seeding of the script's."""
    before, thread.is_unobserved = thread.is_unobserved, True
    try:
        return function(*args)
    finally:
        thread.is_unobserved = before


@dataclass(slots=True)
class NamedGenerator:
    name: str
    generator: Any

    @classmethod
    def of(cls, call: draws.DrawCall) -> "NamedGenerator":
        if call.library == "torch":
            name, generator = fake_device.stream_of(call.args, call.kwargs)
            return cls(_TORCH_NAMES[name], generator)
        is_global = call.owner is draws.GLOBAL_NUMPY or call.owner is draws.GLOBAL_RANDOM
        return cls(call.library if is_global else f"{call.library} generator", call.owner)

    @classmethod
    def named(cls, name: str) -> "NamedGenerator":
        """A global generator. Only torch's need their generator to tell how they were seeded."""
        if name == "cuda":
            return cls(name, torch.cuda.default_generators[torch.cuda.current_device()])
        return cls(name, torch.default_generator if name == "torch" else None)

    @property
    def seeded(self) -> Seeded:
        if self.name in ("numpy", "random"):
            return seedings.by_seed[self.name, 0]
        if self.name.startswith(("numpy", "random")):
            return getattr(self.generator, _ATTRIBUTE, UNKNOWN)
        return seedings.by_seed.get((self.identity, self.generator.initial_seed()), UNKNOWN)

    def note(self, seeded: Seeded, seed: int = 0) -> None:
        """`seed` is a torch generator's."""
        if self.name in ("numpy generator", "random generator"):
            return setattr(self.generator, _ATTRIBUTE, seeded)
        seedings.add(self.identity, seed, seeded)

    def state(self) -> int:
        return generator_state.digest(self.generator)

    def saved(self) -> Callable[[], Any]:
        """A function that puts it back where it is now."""
        return partial(generator_state.set_state, self.generator, generator_state.get_state(self.generator))

    def rewind(self, seed: int = 0) -> None:
        unobserved(generator_state.seed, self.generator, seed)

    @contextmanager
    def rewound(self, seed: int) -> Iterator[None]:
        """Other lines that draw from this generator go on from where it was."""
        restore = self.saved()
        self.rewind(seed)
        try:
            yield
        finally:
            restore()

    @property
    def identity(self) -> object:
        if self.name in GLOBAL:
            return self.name
        return kernels.identity(self.generator) if self.name == "torch generator" else id(self.generator)
