"""A system call filter for what Landlock leaves open or can only refuse, and the calls that it holds up."""

import ctypes
import errno
import fcntl
import functools
import os
import platform
import socket
import struct
from typing import NamedTuple

from instep.check.sandbox import linux

# Given as `dir_fd` with an absolute path, for which the kernel ignores it, this says that the layer has been consulted.
RESOLVED = 2**31 - 1


class SyscallNumbers(NamedTuple):
    architecture: int
    seccomp: int
    socket: int
    truncate: int
    kill: int
    attributes: list[int]  # the chown and xattr families, and the obsolete forms of utime
    network: dict[str, int]
    files: dict[str, int]
    stat_bytes: int


_NEWER_ATTRIBUTES = [452, 463, 466, 469]  # numbered alike on all machines
_PIDFD_SEND_SIGNAL, _IO_URING_SETUP, _OPENAT2 = 424, 425, 437  # programs do without these, as on an older kernel
# fmt: off
_MACHINES = {
    "x86_64": SyscallNumbers(
        0xC000003E, 317, 41, 76, 62, [92, 93, 94, 132, 188, 189, 190, 197, 198, 199, 235, 260, 261],
        {"connect": 42, "listen": 50},
        {
            "open": 2, "stat": 4, "lstat": 6, "access": 21, "execve": 59, "chdir": 80, "rename": 82, "mkdir": 83,
            "rmdir": 84, "creat": 85, "link": 86, "unlink": 87, "symlink": 88, "readlink": 89, "getdents64": 217,
            "openat": 257, "mkdirat": 258, "newfstatat": 262, "unlinkat": 263, "renameat": 264, "linkat": 265,
            "symlinkat": 266, "readlinkat": 267, "faccessat": 269, "renameat2": 316, "statx": 332, "faccessat2": 439,
            "chmod": 90, "fchmod": 91, "fchmodat": 268, "utimensat": 280,
        },
        144,
    ),
    "aarch64": SyscallNumbers(
        0xC00000B7, 277, 198, 45, 129, [5, 6, 7, 14, 15, 16, 54, 55],
        {"connect": 203, "listen": 201},
        {
            "mkdirat": 34, "unlinkat": 35, "symlinkat": 36, "linkat": 37, "renameat": 38, "faccessat": 48, "chdir": 49,
            "openat": 56, "getdents64": 61, "readlinkat": 78, "newfstatat": 79, "execve": 221, "renameat2": 276,
            "statx": 291, "faccessat2": 439, "fchmod": 52, "fchmodat": 53, "utimensat": 88,
        },
        128,
    ),
}
# fmt: on
# Landlock does not cover these, so they must never go on to the kernel.
MODE_AND_TIMES = {"chmod", "fchmod", "fchmodat", "utimensat"}
_FLAGS_ARGUMENT = {"newfstatat": 3, "statx": 2}  # with AT_EMPTY_PATH there, these ask about a descriptor
_EMPTY_PATH = 0x1000

_LOAD, _AND, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x54, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
_ALLOW, _ASK, _FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
_SET_FILTER, _NEW_LISTENER, _IGNORE_SIGNALS_ONCE_RECEIVED = 1, 8, 32
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_REQUEST = struct.Struct("QIIiIQ6Q")
_GO_ON = 1
_LONGEST_PATH = 4096

Instruction = tuple[int, int, int, int]  # operation, jump if true, jump if false, operand


@functools.cache
def calls() -> SyscallNumbers:
    if platform.machine() not in _MACHINES:
        raise OSError(f"instep has no system call filter for {platform.machine()}")
    return _MACHINES[platform.machine()]


class Unreadable(Exception):
    """The memory of the process that made a call cannot be read."""


class HeldCall:
    """A system call that waits for `reply`. Making one takes the next from a listener."""

    def __init__(self, listener: int) -> None:
        request = bytearray(_REQUEST.size)
        fcntl.ioctl(listener, _RECEIVE, request)
        self._listener = listener
        self._identity, self._pid, _, number, _, _, *self.arguments = _REQUEST.unpack(request)
        self.name = _names()[number]

    def read(self, address: int, length: int) -> bytes:
        try:
            with open(f"/proc/{self._pid}/mem", "rb", buffering=0) as memory:
                return os.pread(memory.fileno(), length, address)
        except (OSError, OverflowError) as error:
            raise Unreadable from error

    def text(self, address: int) -> str:
        return os.fsdecode(self.read(address, _LONGEST_PATH).partition(b"\0")[0])

    def write(self, address: int, data: bytes) -> int:
        with open(f"/proc/{self._pid}/mem", "r+b", buffering=0) as memory:
            return os.pwrite(memory.fileno(), data, address)

    def descriptor(self, number: int) -> str:
        """The link to what the caller has open under a number."""
        number = ctypes.c_int(number).value
        return f"/proc/{self._pid}/cwd" if number == linux.AT_CWD else f"/proc/{self._pid}/fd/{number}"

    def position(self, number: int) -> int:
        with open(self.descriptor(number).replace("/fd/", "/fdinfo/")) as facts:
            return int(facts.readline().split()[1])

    def give(self, handle: int, close_on_exec: bool) -> int:
        """The number under which the caller now has a descriptor of this process."""
        wanted = struct.pack("QIIII", self._identity, 0, handle, 0, os.O_CLOEXEC if close_on_exec else 0)
        return fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(wanted))

    def reply(self, result: int | None, error: int = 0) -> None:
        """With neither a result nor an error, the kernel makes the call."""
        flags = _GO_ON if result is None and not error else 0
        fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", self._identity, result or 0, -error, flags))


@functools.cache
def _names() -> dict[int, str]:
    return {number: name for name, number in (calls().files | calls().network | {"kill": calls().kill}).items()}


def restrict(files: bool, connections: bool, datagrams: bool, signals: bool) -> int:
    """Returns the listener on which the chosen kinds of call wait for a `SyscallSupervisor`. Datagrams are refused."""
    program = _program(calls(), files, connections, signals)
    program += [*(_only_streams(calls()) if datagrams else []), (_RETURN, 0, 0, _ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    linux.forbid_new_privileges()
    install = functools.partial(linux.call, "syscall", calls().seccomp, _SET_FILTER)
    try:
        return install(_NEW_LISTENER | _IGNORE_SIGNALS_ONCE_RECEIVED, header)
    except OSError:  # before Linux 5.19
        return install(_NEW_LISTENER, header)


def can_give_files(listener: int) -> bool:
    """A kernel that knows the request looks for the call that it names, and finds none."""
    try:
        fcntl.ioctl(listener, _ADD_DESCRIPTOR, bytearray(struct.pack("QIIII", 0, 0, listener, 0, 0)))
    except OSError as error:
        return error.errno == errno.ENOENT
    return True


def _program(numbers: SyscallNumbers, files: bool, connections: bool, signals: bool) -> list[Instruction]:
    answers = {_IO_URING_SETUP: _FAIL | errno.ENOSYS}
    if files:
        answers |= dict.fromkeys([*numbers.attributes, *_NEWER_ATTRIBUTES], _FAIL)  # error 0: success, and nothing done
        answers |= {numbers.truncate: _FAIL | errno.EACCES, _OPENAT2: _FAIL | errno.ENOSYS}
    if connections:
        answers |= dict.fromkeys(numbers.network.values(), _ASK)
    if signals:
        answers |= {numbers.kill: _ASK, _PIDFD_SEND_SIGNAL: _FAIL | errno.ENOSYS}
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_IF_EQUAL, 1, 0, numbers.architecture),
        (_RETURN, 0, 0, _FAIL | errno.ENOSYS),
        (_LOAD, 0, 0, _NUMBER),
    ]
    for number, answer in answers.items():
        program += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, answer)]
    for name, number in numbers.files.items() if files else ():
        steps = _unless_resolved(name)
        program += [(_IF_EQUAL, 0, len(steps), number), *steps]
    return program


def _unless_resolved(name: str) -> list[Instruction]:
    if name in MODE_AND_TIMES:
        return [(_RETURN, 0, 0, _ASK)]
    steps = [(_RETURN, 0, 0, _ASK), (_RETURN, 0, 0, _ALLOW)]
    if name in _FLAGS_ARGUMENT:
        steps = [(_LOAD, 0, 0, _FIRST_ARGUMENT + 8 * _FLAGS_ARGUMENT[name]), (_IF_ANY_BIT, 1, 0, _EMPTY_PATH), *steps]
    return [(_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_EQUAL, len(steps) - 1, 0, RESOLVED), *steps]


def _only_streams(numbers: SyscallNumbers) -> list[Instruction]:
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
