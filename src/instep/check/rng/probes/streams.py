"""The stream behind a draw: its state, and how it came by it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from instep.check.events import BatchKey, Origin
from instep.check.probes import draws, position
from instep.library import generator_state
from instep.torch_compat import fake_device, kernels

GLOBAL = ("torch", "cuda", "numpy", "random")
_TORCH_NAMES = {"cpu": "torch", "cuda": "cuda", "own": "torch generator"}
_MOST_SEEDS = 4096
_ATTRIBUTE = "_instep_seeding"


@dataclass(frozen=True)
class Seeded:
    origin: Origin
    during: BatchKey | None = None
    serial: int = 0


UNSEEDED = Seeded(Origin((), seeded=False))
UNKNOWN = Seeded(Origin((), seeded=True))

serial = 0  # counts seedings
# A torch generator keeps its seed when its state is saved and restored, so `fork_rng` leaves its origin right.
_by_seed: dict[tuple[object, int], Seeded] = {}


@dataclass(slots=True)
class Stream:
    name: str
    generator: Any

    @classmethod
    def of(cls, call: draws.Call) -> "Stream":
        if call.library == "torch":
            name, generator = fake_device.stream_of(call.args, call.kwargs)
            return cls(_TORCH_NAMES[name], generator)
        is_global = call.owner is draws.GLOBAL_NUMPY or call.owner is draws.GLOBAL_RANDOM
        return cls(call.library if is_global else f"{call.library} generator", call.owner)

    @classmethod
    def named(cls, name: str) -> "Stream":
        """A global stream. Only torch's need their generator to tell how they were seeded."""
        if name == "cuda":
            return cls(name, torch.cuda.default_generators[torch.cuda.current_device()])
        return cls(name, torch.default_generator if name == "torch" else None)

    @property
    def seeded(self) -> Seeded:
        if self.name in ("numpy", "random"):
            return _by_seed[self.name, 0]
        if self.name.startswith(("numpy", "random")):
            return getattr(self.generator, _ATTRIBUTE, UNKNOWN)
        return _by_seed.get((self.identity, self.generator.initial_seed()), UNKNOWN)

    def note(self, seeded: Seeded, seed: int = 0) -> None:
        """`seed` is a torch generator's."""
        if self.name in ("numpy generator", "random generator"):
            return setattr(self.generator, _ATTRIBUTE, seeded)
        if len(_by_seed) > _MOST_SEEDS:
            for key in [key for key, each in _by_seed.items() if each.during and key[1]]:
                del _by_seed[key]
        _by_seed[self.identity, seed % (1 << 64)] = seeded

    def state(self) -> int:
        return generator_state.digest(self.generator)

    def saved(self) -> Callable[[], Any]:
        """A function that puts the stream back where it is now."""
        return partial(generator_state.set_state, self.generator, generator_state.get_state(self.generator))

    def rewind(self, unobserved: Callable[..., Any], seed: int = 0) -> None:
        """Put the stream in a fixed state. `unobserved` calls a function without it counting as a seeding."""
        unobserved(generator_state.seed, self.generator, seed)

    @property
    def identity(self) -> object:
        if self.name in GLOBAL:
            return self.name
        return kernels.identity(self.generator) if self.name == "torch generator" else id(self.generator)


def seeded_here() -> Seeded:
    global serial
    serial += 1
    return Seeded(Origin(position.stack(3), seeded=True), position.thread.fetching, serial)
