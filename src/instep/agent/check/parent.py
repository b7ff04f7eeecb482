"""The warm parent: imports torch and the script's heavy libraries once, and then forks a process for each request.

Its arguments are the control socket's descriptor, a scratch folder, and import statements. It ends, and ends its
children, when its standard input closes.
"""

import gc
import os
import select
import signal
import socket
import sys
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from instep.agent.check import forks

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_CHANGES = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.link", "os.truncate"}

_scratch: str | None = None


def main(control: str, scratch: str, *statements: str) -> None:
    global _scratch
    gc.disable()
    _scratch = scratch
    sys.addaudithook(_forbid_writing)
    from instep.agent.check import rank

    rank.preload()
    for statement in statements:
        with suppress(Exception):  # the script will meet the same error, and show it
            exec(statement, {})
    _scratch = None
    gc.freeze()
    gc.enable()
    _serve(socket.socket(fileno=int(control)), rank.main)


def _forbid_writing(event: str, args: tuple[Any, ...]) -> None:
    """These imports run outside any sandbox, so to them the disk is read-only."""
    if _scratch and (event in _CHANGES or (event == "open" and args[2] & _WRITING and not isinstance(args[0], int))):
        path = os.path.abspath(os.fsdecode(args[0]))
        if not path.startswith(_scratch) and path != os.devnull:
            raise PermissionError(13, "instep check writes no real file", path)


def _serve(control: socket.socket, become: Any) -> None:
    lines: dict[int, Connection] = {}  # by pid
    forsaken: set[int] = set()
    woken, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        watched: list[Any] = [0, control, woken, *(lines[pid] for pid in lines.keys() - forsaken)]
        ready = select.select(watched, [], [])[0]
        for pid in [pid for pid, line in lines.items() if line in ready or 0 in ready]:
            forsaken.add(pid)
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        if 0 in ready:
            os._exit(0)
        if woken in ready:
            os.read(woken, 4096)
            _reap(lines, forsaken)
        if control in ready:
            _fork(control, lines, become, (woken, waker))


def _fork(control: socket.socket, lines: dict[int, Connection], become: Any, own: tuple[int, ...]) -> None:
    first, *descriptors = socket.recv_fds(control, 1, forks.MOST_DESCRIPTORS)[1]
    line = Connection(first)
    with suppress(EOFError, OSError), warnings.catch_warnings(action="ignore"):
        wanted = line.recv_bytes()
        lines[pid := os.fork()] = line
        if pid:
            line.send_bytes(str(pid).encode())
    if 0 in lines:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        control.close()
        for each in lines.values():
            each.close()
        for descriptor in own:
            os.close(descriptor)
        become(wanted, descriptors)
    for descriptor in descriptors:
        os.close(descriptor)


def _reap(lines: dict[int, Connection], forsaken: set[int]) -> None:
    for pid in list(lines):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            forsaken.discard(pid)
            with suppress(OSError), lines.pop(pid) as line:
                line.send_bytes(str(os.waitstatus_to_exitcode(status)).encode())
            with suppress(OSError):  # its workers
                os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
