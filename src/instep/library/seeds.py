"""Seeding: once for a script, and as a function of position for everything that must not depend on the rank."""

import hashlib
import operator
import random
import struct

import numpy as np
import torch

from instep.library import early_settings, generator_state, ranks
from instep.library.generators import Generator, Named
from instep.torch_compat import training as internals

Key = tuple[int | str, ...]

_WORD = 1 << 32
_TWISTER_WORDS = struct.Struct("<624I")


def seed(value: int, *, per_rank: bool = False) -> None:
    """Seed Python's, numpy's and torch's generators, on every device.

    By default all ranks get the same streams, for building the model. With `per_rank`, each gets its own, for dropout
    and noise; no rank of one seed repeats a rank of the next, as they do with `seed + rank`.
    """
    value = operator.index(value)
    early_settings.at_seed()
    if per_rank:
        # torch's CPU generator keeps 32 bits. An odd stride is a bijection on those, so two ranks never collide.
        stride = ranks.rank() * 0x9E3779B9
        seeds = [(mix(value, "rank", library) + stride) % (1 << 63) for library in range(3)]
    else:
        seeds = [value if 0 <= value < _WORD else mix(value) >> 1] * 3
    random.seed(seeds[0])
    np.random.seed(seeds[1] % _WORD)
    torch.manual_seed(seeds[2])


def mix(*parts: int | str) -> int:
    """64 bits that depend on every part and on their order."""
    return int.from_bytes(_stream(parts, 8), "little")


def reseed(key: Key, others: Named, device: torch.device | None = None) -> None:
    """Make the global generators of the host and of `device`, and `others`, a function of the key alone.

    Each gets far more than 32 bits of it, since a run has enough keys for 32 bits to collide.
    """
    data = _stream(key, 32 + internals.TWISTER_BYTES)
    random.seed(int.from_bytes(data[:16], "little"))
    if type(np.random.get_bit_generator()) is np.random.MT19937:  # type: ignore[attr-defined]
        words = _TWISTER_WORDS.unpack(data[:39:-1])  # torch's, backwards; numpy reads a tuple faster than an array
        np.random.set_state(("MT19937", words, len(words), 0, 0.0))  # type: ignore[arg-type]
    else:
        np.random.seed(int.from_bytes(data[16:20], "little"))
    internals.set_twister(torch.default_generator, data[32:])
    if device and device.type == "cuda":
        internals.seed_gpu(device.index, mix(*key, "device"))
    for path, generator in others.items():
        _reseed_one(generator, (*key, "own", path))


def _reseed_one(generator: Generator, key: Key) -> None:
    if isinstance(generator, np.random.RandomState):
        generator.seed(np.frombuffer(_stream(key, 16), "<u4"))
    elif not isinstance(generator, np.random.Generator | random.Random) and generator.device.type == "cpu":
        internals.set_twister(generator, _stream(key, internals.TWISTER_BYTES))
    else:
        generator_state.seed(generator, mix(*key))


def _stream(key: Key, size: int) -> bytes:
    return hashlib.shake_128(repr(key).encode()).digest(size)
