"""Where there are no namespaces: the kernel refuses real writes and connections, and `redirect` makes most succeed."""

import ctypes
import json
import os
import socket
import stat

from instep.sandbox import landlock, seccomp
from instep.sandbox.plan import Plan

# Devices, terminals, and the thread names that CUDA's driver sets. Not all of /dev, where root could reach the disks.
_SPECIAL_FILES = ["/proc", "/dev/pts", "/dev/dri", "/dev/nvidia-caps", "/dev/infiniband"]


def confine(plan: Plan) -> None:
    if plan.method == "seatbelt":
        _seatbelt(plan)
    elif plan.method == "landlock":
        with socket.socket(socket.AF_UNIX) as gate:
            if not plan.network:
                gate.connect(plan.gate)  # first, since afterwards a connection waits for the gate's answer
            if (listener := _landlock(plan)) is not None:
                socket.send_fds(gate, [b"."], [listener])
                os.close(listener)


def try_out(plan: Plan) -> None:
    """Confine this process, and raise OSError unless a write to a file of our own is then refused."""
    if plan.method == "none":
        return
    canary = os.path.join(plan.scratch, f"canary-{plan.method}")
    open(canary, "x").close()
    (_seatbelt if plan.method == "seatbelt" else _landlock)(plan)
    try:
        open(canary, "w").close()
    except PermissionError:
        return
    raise OSError("the kernel accepted the rules and does not enforce them")


def _writable(plan: Plan) -> list[str]:
    return [plan.layer, plan.notes, plan.temporary, *plan.shared]


def _landlock(plan: Plan) -> int | None:
    if not landlock.version():
        raise OSError("the kernel has no Landlock, or a container forbids it")
    devices = [entry.path for entry in os.scandir("/dev") if stat.S_ISCHR(entry.stat(follow_symlinks=False).st_mode)]
    landlock.restrict([*_writable(plan), "/dev/shm"], existing=[*_SPECIAL_FILES, *devices])
    return seccomp.restrict(network=plan.network)


def _seatbelt(plan: Plan) -> None:
    places = " ".join(f"(subpath {json.dumps(path, ensure_ascii=False)})" for path in [*_writable(plan), "/dev"])
    profile = f"(version 1) (allow default) (deny file-write*) (allow file-write* {places})"
    if not plan.network:
        profile += ' (deny network-outbound (remote ip)) (allow network-outbound (remote ip "localhost:*"))'
    error = ctypes.c_char_p()
    if ctypes.CDLL(None).sandbox_init(os.fsencode(profile), ctypes.c_uint64(0), ctypes.byref(error)):
        raise OSError(f"sandbox_init: {(error.value or b'').decode()}")
