"""Refuses namespaces, as a container does by default. `python container.py COMMAND...` runs a command so."""

import ctypes
import errno
import os
import platform
import struct
import sys

CALLS = {"x86_64": {"mount": 165, "unshare": 272, "setns": 308}, "aarch64": {"mount": 40, "unshare": 97, "setns": 268}}
IN_A_CONTAINER = [sys.executable, "-IS", __file__]

_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x50000
_SET_SECCOMP, _FILTER, _NO_NEW_PRIVILEGES = 22, 2, 38


def refuse_namespaces():
    """For good, in this thread and all that it starts."""
    numbers = CALLS[platform.machine()].values()
    tests = [(_IF_EQUAL, len(numbers) - index, 0, number) for index, number in enumerate(numbers)]
    steps = [(_LOAD, 0, 0, 0), *tests, (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _FAIL | errno.EPERM)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
    assert prctl(_SET_SECCOMP, _FILTER, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0


if __name__ == "__main__":
    refuse_namespaces()
    os.execvp(sys.argv[1], sys.argv[1:])
