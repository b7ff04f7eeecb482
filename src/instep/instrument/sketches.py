"""Small summaries of large tensors."""

from hashlib import shake_128

import numpy as np

_BLOCK = 1 << 16
_ODD = np.uint32(0x9E3779B1)
_signs = np.zeros(0, np.int8)


def sketch(array: np.ndarray, size: int) -> np.ndarray:
    """Sums with random signs, into `size` buckets (a power of two). A tensor that small is kept as it is.

    It is linear, so sketches of ranks and of shards add up, and it keeps distances to about 1/sqrt(2 size).
    """
    flat = _real(array)
    if len(flat) <= size:
        return flat.astype(np.float64)
    signs, total = _signs_for(len(flat)), np.zeros(size)
    with np.errstate(all="ignore"):
        for start in range(0, len(flat), _BLOCK):
            block = flat[start : start + _BLOCK]
            block = np.multiply(block, signs[start : start + len(block)], dtype=np.float64)
            whole = len(block) // size * size
            total += block[:whole].reshape(-1, size).sum(0)
            total[: len(block) - whole] += block[whole:]
    return total


def sample(array: np.ndarray, size: int) -> np.ndarray:
    """The lowest hashes of the distinct values, so two tensors that share values share them in any layout.

    Values are rounded to float32, in which float64 results that differ by rounding are equal.
    """
    return _lowest(hashes(array), size)


def sampled_positions(array: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each value of `sample` first occurs in the flattened array, and whether it occurs again."""
    every = hashes(array)
    positions = np.flatnonzero((every != 0) & (every <= _lowest(every, size).max(initial=0)))
    _, first, counts = np.unique(every[positions], return_index=True, return_counts=True)
    return positions[first], counts > 1


def _lowest(every: np.ndarray, size: int) -> np.ndarray:
    """Without zeros. Hashes are spread evenly, so it is mostly enough to sort those below a bound."""
    if (count := np.count_nonzero(every)) > 8 * size:
        for expected in 2 * size, 16 * size:
            if expected < count and len(low := _distinct(every[every < (expected << 32) // int(count)])) >= size:
                return low[:size].copy()
    return _distinct(every)[:size].copy()


def _distinct(values: np.ndarray) -> np.ndarray:
    """Sorted, and without zeros. `np.unique` takes many times as long from numpy 2.3 on."""
    values = np.sort(values[values != 0])
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def checksum(array: np.ndarray) -> int:
    """The same for any order of the elements, and the sum of the checksums of any split of them."""
    return int(hashes(array).sum(dtype=np.uint64))


def hashes(array: np.ndarray) -> np.ndarray:
    """Zero for zeros, infinities and NaN, which all tensors may share."""
    with np.errstate(all="ignore"):
        values = _real(array).astype(np.float32)
    values[~np.isfinite(values) | (values == 0)] = 0
    bits = values.view(np.uint32)
    for shift in 16, 15:
        bits ^= bits >> shift
        bits *= _ODD
    return bits


def _real(array: np.ndarray) -> np.ndarray:
    flat = np.ascontiguousarray(array).reshape(-1)
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


def _signs_for(length: int) -> np.ndarray:
    """From a hash, as no generator may be touched."""
    global _signs
    if len(_signs) < length:
        bits = np.unpackbits(np.frombuffer(shake_128(b"instep").digest(length // 4 + 1), np.uint8))
        _signs = bits.view(np.int8) * 2 - 1
    return _signs
