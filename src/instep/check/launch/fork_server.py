"""The warm parent: imports torch and the script's heavy libraries once, and then forks a process for each request.

Its arguments are the control socket's descriptor, a scratch folder, and import statements. A line on its standard input
gives more statements, and variables for them. It ends, and ends all its descendants, when that input closes.
"""

import ctypes
import gc
import json
import os
import select
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

from instep.check.launch import fork_requests
from instep.check.sandbox import linux
from instep.guard.launcher import processes

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_CHANGES = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.link", "os.truncate"}

_scratch: str | None = None


def main(control: str, scratch: str, *statements: str) -> None:
    linux.adopt_orphans()
    sys.addaudithook(_forbid_writing)
    with _importing(scratch):
        from instep.check.launch import rank

        rank.preload()
        _import(statements, sys.orig_argv[: len(sys.orig_argv) - len(statements)])

    def import_more(line: bytes) -> None:
        more, variables = json.loads(line)
        os.environ.update(variables)
        with _importing(scratch):
            _import(more, sys.orig_argv)

    try:
        _serve(socket.socket(fileno=int(control)), rank.main, import_more)
    except Exception:
        traceback.print_exc()
    finally:
        processes.kill(psutil.Process().children(recursive=True))
        os._exit(0)


@contextmanager
def _importing(scratch: str) -> Iterator[None]:
    global _scratch
    linux.signal_at_parents_death(signal.SIGKILL)  # since it does not listen to its input meanwhile
    gc.disable()
    _scratch = scratch
    yield
    _scratch = None
    gc.freeze()
    gc.enable()
    linux.signal_at_parents_death(0)


def _import(statements: Sequence[str], command: Sequence[str]) -> None:
    """`command` starts this parent again without them."""
    for done, statement in enumerate(statements):
        with suppress(Exception):  # the script will meet the same error, and show it
            exec(statement, {})
        # No fork could use CUDA now, and DeepSpeed chooses its device for good as it is imported. So the ranks must
        # make this import and the rest themselves.
        if _has_started_cuda() or "deepspeed" in sys.modules:
            os.execv(sys.executable, [*command, *statements[:done]])


def _has_started_cuda() -> bool:
    """Through torch, or by any library through the driver, which counts devices only once it is initialized."""
    with suppress(OSError):
        if ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD).cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:
            return True
    return sys.modules["torch"].cuda.is_initialized()


def _forbid_writing(event: str, args: tuple[Any, ...]) -> None:
    """These imports run outside any sandbox, so to them the disk is read-only."""
    if _scratch and (event in _CHANGES or (event == "open" and args[2] & _WRITING and not isinstance(args[0], int))):
        path = os.path.abspath(os.fsdecode(args[0]))
        if not path.startswith(_scratch) and path != os.devnull:
            raise PermissionError(13, "instep check writes no real file", path)


def _serve(control: socket.socket, become: Any, import_more: Callable[[bytes], None]) -> None:
    lines: dict[int, Connection] = {}  # by pid
    killed: set[int] = set()
    woken, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        watched: list[Any] = [0, control, woken, *(lines[pid] for pid in lines.keys() - killed)]
        ready = select.select(watched, [], [])[0]
        for pid in [pid for pid, line in lines.items() if line in ready]:
            killed.add(pid)
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        if 0 in ready:
            with open(0, "rb", closefd=False) as given:
                if not (line_of_input := given.readline()):
                    return
            import_more(line_of_input)
        if woken in ready:
            os.read(woken, 4096)
            _reap(lines, killed)
        if control in ready:
            _fork(control, lines, become, (woken, waker))


def _fork(control: socket.socket, lines: dict[int, Connection], become: Any, own: tuple[int, ...]) -> None:
    first, *descriptors = socket.recv_fds(control, 1, fork_requests.MOST_DESCRIPTORS)[1]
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


def _reap(lines: dict[int, Connection], killed: set[int]) -> None:
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            if pid in lines:  # and not an orphan
                killed.discard(pid)
                with suppress(OSError), lines.pop(pid) as line:
                    line.send_bytes(str(os.waitstatus_to_exitcode(status)).encode())
                with suppress(OSError):  # its workers
                    os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
