"""Digests a CPU tensor's bytes where they lie. Going through numpy would be an operation, and would fix its size."""

import ctypes
import sys

from xxhash import xxh3_64_intdigest

MASK = (1 << 63) - 1  # a digest fits a signed 64-bit word
_READ_ONLY = 0x100

# All addresses from 1 on. A slice of this costs a tenth of a call through ctypes, and only the slice is ever read.
_MEMORY = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)(1, sys.maxsize, _READ_ONLY)


def digest_memory(address: int, length: int) -> int:
    return xxh3_64_intdigest(_MEMORY[address - 1 : address - 1 + length]) & MASK
