"""The weights of each compared iteration: one process's initial weights, with noise. This module imports no torch.

Every process computes what it needs of them, one parameter at a time. The noise makes biases and norms differ from
their constants, which would hide a bias that is added twice, and makes each parameter's values its own.
"""

from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from instep.check.scaling.layouts.events import LayoutConfig

_NOISE = 0.1  # the width of the noise, against the typical size of a parameter's elements
_SIZE_OF_ZEROS = 0.4


def path_of(directory: str | Path, key: str) -> Path:
    return Path(directory, f"weights-{key}.npy")


def initial(directory: str | Path, key: str) -> np.ndarray:
    return np.load(path_of(directory, key), mmap_mode="r")


def given(config: LayoutConfig, target: str, iteration: int) -> np.ndarray:
    """The whole of which each rank takes its piece."""
    flattening = config.flat.get(target)
    source = flattening.source if flattening else target
    values = np.array(initial(config.weights, source), np.float64)
    size = np.abs(values).mean() if values.any() else _SIZE_OF_ZEROS
    generator = np.random.Generator(np.random.PCG64([xxh3_64_intdigest(source.encode()), iteration]))
    values += (generator.random(values.shape) - 0.5) * (_NOISE * size)
    if not flattening:
        return values
    first = tuple(slice(1 if dim in flattening.dims else None) for dim in range(values.ndim))
    return np.array(np.broadcast_to(values[first], values.shape))


def assembled(config: LayoutConfig, target: str, iteration: int) -> np.ndarray:
    """The ranks' pieces of it, put together by `config.pieces`."""
    whole = given(config, target, iteration)
    for taken, placed in zip(config.given, config.pieces, strict=True):
        if placed.target == target and taken != placed:
            whole[placed.in_target] = given(config, taken.target, iteration)[taken.in_target]
    return whole
