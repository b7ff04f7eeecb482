"""A shuffle of any length that is computed, not stored: any position costs the same, and none needs another."""

import numpy as np

from instep.library.seeds import Key, mix

_ROUNDS = 8
_SORTED_UP_TO = 1 << 14  # Feistel networks on few bits show patterns, and sorting so few keys is cheap


class Permutation:
    """Uses only integer arithmetic of its own, so the order is the same under every numpy and torch."""

    def __init__(self, length: int, key: Key) -> None:
        self._length = length
        self._keys = [np.uint64(mix(*key, "round", index)) for index in range(_ROUNDS)]
        self._table = None
        if length <= _SORTED_UP_TO:
            self._table = np.argsort(_scramble(_scramble(np.arange(length, dtype=np.uint64) ^ self._keys[0])))

    def at(self, positions: np.ndarray) -> np.ndarray:
        if self._table is not None:
            return self._table[positions]
        values = self._encrypt(positions.astype(np.uint64))
        # The network permutes a power of two. Following a value's cycle leads back into range.
        outside = np.flatnonzero(values >= self._length)
        while len(outside):
            values[outside] = again = self._encrypt(values[outside])
            outside = outside[again >= self._length]
        return values

    def _encrypt(self, values: np.ndarray) -> np.ndarray:
        bits = (self._length - 1).bit_length()
        high_bits, low_bits = bits // 2, bits - bits // 2
        high, low = values >> np.uint64(low_bits), values & np.uint64((1 << low_bits) - 1)
        for key in self._keys:
            high, low = low, high ^ (_scramble(low ^ key) >> np.uint64(64 - high_bits))
            high_bits, low_bits = low_bits, high_bits
        return high << np.uint64(low_bits) | low


_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)
_HALF = np.uint64(32)


def _scramble(values: np.ndarray) -> np.ndarray:
    """A bijection on 64 bits whose high bits depend on all of the input."""
    values = values * _ODD[0]
    values ^= values >> _HALF
    values *= _ODD[1]
    return values
