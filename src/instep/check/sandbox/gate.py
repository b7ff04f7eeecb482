"""Where namespaces are missing, a thread of the driver answers the system calls that a launch's filter holds up.

It lets the processes connect only to one another, and passes calls on files to `NativeCalls`. It must be in the driver,
since most kernels let only an ancestor read a process's memory. A command always has one, so that its `pkill` ends no
process but its own.
"""

import contextlib
import ctypes
import errno
import ipaddress
import os
import select
import socket
import sys
import threading

import psutil

from instep.check.sandbox.native import NativeCalls
from instep.check.sandbox.plan import SandboxPlan, is_within
from instep.check.sandbox.seccomp import MODE_AND_TIMES, HeldCall, Unreadable

_LONGEST_ADDRESS = 128
_LISTENING = "0A"


class SyscallSupervisor:
    """Answers the calls that `seccomp.restrict` holds up. Once it is closed, they all fail."""

    def __init__(self, plan: SandboxPlan) -> None:
        self.files = NativeCalls(plan)
        self._plan = plan
        self.is_network_open = plan.network
        self.ancestor = 0  # of all the processes that may be signalled
        self.has_kept_a_signal = False
        self._server = socket.socket(socket.AF_UNIX)
        with plan.gate() as path:
            self._server.bind(path)
        self._server.listen()
        self._stopped, self._stop = socket.socketpair()
        self._own: set[str] = set()  # the sockets on which the launch listens
        self._thread = threading.Thread(target=self._serve, name="instep-gate", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.close()
        self._thread.join()
        self.files.close()
        self._server.close()
        self._stopped.close()

    def _serve(self) -> None:
        poller = select.poll()
        for each in self._server, self._stopped:
            poller.register(each, select.POLLIN)
        listeners: set[int] = set()
        while self._stopped.fileno() not in (ready := dict(poller.poll())):
            for handle, events in ready.items():
                if handle == self._server.fileno():
                    with self._server.accept()[0] as rank:
                        for listener in socket.recv_fds(rank, 1, 1)[1]:
                            listeners.add(listener)
                            poller.register(listener, select.POLLIN)
                elif events & select.POLLIN:
                    with contextlib.suppress(OSError):  # the caller was interrupted, or has ended
                        self._answer(HeldCall(handle))
                else:
                    poller.unregister(handle)
        for listener in listeners:
            os.close(listener)

    def _answer(self, call: HeldCall) -> None:
        result, error = None, 0
        try:
            if call.name == "listen":
                self._own.add(os.readlink(call.descriptor(call.arguments[0])))
            elif call.name == "connect":
                if not self.is_network_open:
                    error = self._judge(call.read(call.arguments[1], min(call.arguments[2], _LONGEST_ADDRESS)))
            elif call.name == "kill":
                if not self._may_signal(*(ctypes.c_int(each).value for each in call.arguments[:2])):
                    self.has_kept_a_signal, result = True, 0
            else:
                result = self.files.answer(call)
        except Unreadable:  # Landlock still refuses what would change a real file
            error = errno.EACCES if call.name in ("connect", *MODE_AND_TIMES) else 0
        except Exception as failure:  # of any kind, or the caller would wait for ever
            error = getattr(failure, "errno", None) or errno.EACCES
        call.reply(result, error)

    def _may_signal(self, target: int, number: int) -> bool:
        """A negative target is a process group, and 0 is the caller's own."""
        if not (number and target):
            return True
        if target == -1:
            return False
        own = {each.pid for each in psutil.Process(self.ancestor).children(recursive=True)} if self.ancestor else set()
        if target > 0:
            return target in own or not psutil.pid_exists(target)
        for pid in own:  # a group lies within one session, and the command has its own
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(pid) == -target:
                    return True
        return False

    def _judge(self, address: bytes) -> int:
        destination = parse(address)
        if destination is None:
            return 0 if self._is_own_file(address) else errno.ECONNREFUSED
        host, port = destination
        if not (host.is_loopback or host.is_unspecified):
            return errno.ENETUNREACH
        servers = _listening_on(port)
        return 0 if servers and servers <= self._own else errno.ECONNREFUSED

    def _is_own_file(self, address: bytes) -> bool:
        """A service behind a socket file, such as a database, could change files for the script."""
        path = os.fsdecode(address[2:].partition(b"\0")[0])
        is_file = int.from_bytes(address[:2], sys.byteorder) == socket.AF_UNIX and path
        # An overlay shows a real socket's file, and leads to no service through it.
        return not is_file or self._plan.is_overlay or is_within(path, self._plan.scratch)


def parse(address: bytes) -> tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int] | None:
    """The host and port of a `struct sockaddr`, or None if it is no internet address."""
    family, port = int.from_bytes(address[:2], sys.byteorder), int.from_bytes(address[2:4], "big")
    if family == socket.AF_INET:
        return ipaddress.IPv4Address(address[4:8]), port
    if family == socket.AF_INET6:
        host = ipaddress.IPv6Address(address[8:24])
        return host.ipv4_mapped or host, port
    return None


def _listening_on(port: int) -> set[str]:
    found = set()
    for table in filter(os.path.exists, ["/proc/net/tcp", "/proc/net/tcp6"]):
        with open(table) as lines:
            for fields in map(str.split, lines):
                if fields[3] == _LISTENING and fields[1].endswith(f":{port:04X}"):
                    found.add(f"socket:[{fields[9]}]")
    return found
