"""A system call filter for what Landlock leaves open: a file's mode, owner and times, and the network."""

import ctypes
import errno
import platform
import socket
import struct
from typing import NamedTuple

from instep.sandbox import linux


class Calls(NamedTuple):
    architecture: int
    seccomp: int
    socket: int
    connect: int
    listen: int
    truncate: int
    attributes: list[int]  # the chmod, chown, utime and xattr families


_NEWER_ATTRIBUTES = [452, 463, 466, 469]  # numbered alike on all machines
_IO_URING_SETUP = 425
_MACHINES = {
    "x86_64": Calls(
        0xC000003E, 317, 41, 42, 50, 76, [*range(90, 95), 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268, 280]
    ),
    "aarch64": Calls(0xC00000B7, 277, 198, 203, 201, 45, [5, 6, 7, 14, 15, 16, 52, 53, 54, 55, 88]),
}

_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
_ALLOW, _ASK, _FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
_SET_FILTER, _NEW_LISTENER = 1, 8

Instruction = tuple[int, int, int, int]  # operation, jump if true, jump if false, operand


def calls() -> Calls:
    if platform.machine() not in _MACHINES:
        raise OSError(f"instep has no system call filter for {platform.machine()}")
    return _MACHINES[platform.machine()]


def restrict(network: bool) -> int | None:
    """Without `network`, returns a descriptor on which each `connect` and `listen` waits for a `Gate`'s answer."""
    program = _program(calls(), network)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    linux.forbid_new_privileges()
    listener = linux.call("syscall", calls().seccomp, _SET_FILTER, 0 if network else _NEW_LISTENER, header)
    return None if network else listener


def _program(numbers: Calls, network: bool) -> list[Instruction]:
    answers = dict.fromkeys([*numbers.attributes, *_NEWER_ATTRIBUTES], _FAIL)  # error 0: success, and nothing done
    answers |= {numbers.truncate: _FAIL | errno.EACCES, _IO_URING_SETUP: _FAIL | errno.ENOSYS}
    if not network:
        answers |= {numbers.connect: _ASK, numbers.listen: _ASK}
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_IF_EQUAL, 1, 0, numbers.architecture),
        (_RETURN, 0, 0, _FAIL | errno.ENOSYS),
        (_LOAD, 0, 0, _NUMBER),
    ]
    for number, answer in answers.items():
        program += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, answer)]
    return [*program, *([] if network else _only_streams(numbers)), (_RETURN, 0, 0, _ALLOW)]


def _only_streams(numbers: Calls) -> list[Instruction]:
    """Other internet sockets can send without connecting. Each jump out lands just past the end."""
    return [
        (_IF_EQUAL, 0, 7, numbers.socket),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_IF_EQUAL, 1, 0, socket.AF_INET),
        (_IF_EQUAL, 0, 4, socket.AF_INET6),
        (_LOAD, 0, 0, _SECOND_ARGUMENT),
        (_AND, 0, 0, 0xF),
        (_IF_EQUAL, 1, 0, socket.SOCK_STREAM),
        (_RETURN, 0, 0, _FAIL | errno.ENETUNREACH),
    ]
