"""The Linux system calls that Python 3.11 does not offer."""

import ctypes
import fcntl
import os
import socket
import struct
from typing import Any

NEW_MOUNTS, NEW_USERS, NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
BIND, RECURSIVE, PRIVATE = 0x1000, 0x4000, 0x40000
AT_CWD = -100

_libc = ctypes.CDLL(None, use_errno=True)
_MOUNT_SETATTR = 442
_AT_RECURSIVE, _READ_ONLY = 0x8000, 1
_PARENT_DEATH_SIGNAL, _CHILD_SUBREAPER, _NO_NEW_PRIVILEGES = 1, 36, 38
_CAPABILITIES_3 = 0x20080522
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def call(name: str, *args: Any) -> int:
    result = getattr(_libc, name)(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), flags, os.fsencode(options))


def make_read_only(target: str) -> None:
    """A mount, and all beneath it."""
    attributes = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
    call("syscall", _MOUNT_SETATTR, AT_CWD, os.fsencode(target), _AT_RECURSIVE, attributes, len(attributes))


def join_namespaces(pid: int, kinds: list[str]) -> None:
    handles = [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in kinds]
    for handle in handles:
        call("setns", handle, 0)
        os.close(handle)


def forbid_new_privileges() -> None:
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)


def signal_at_parents_death(number: int) -> None:
    """0 for none."""
    call("prctl", _PARENT_DEATH_SIGNAL, number, 0, 0, 0)


def adopt_orphans() -> None:
    """A descendant whose parent ends becomes a child of this process."""
    call("prctl", _CHILD_SUBREAPER, 1, 0, 0, 0)


def drop_capabilities() -> None:
    call("capset", ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_3, 0)), bytes(24))


def raise_loopback() -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
