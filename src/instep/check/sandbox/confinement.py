"""Where there are no namespaces: the kernel refuses real writes and connections, and the writes go to a layer."""

import array
import contextlib
import os
import socket
import stat
from collections.abc import Iterator

from instep.check.sandbox import landlock, seccomp
from instep.check.sandbox.plan import SandboxPlan

# Devices, terminals, and the thread names that CUDA's driver sets. Not all of /dev, where root could reach the disks.
_SPECIAL_FILES = ["/proc", "/dev/pts", "/dev/dri", "/dev/nvidia-caps", "/dev/infiniband"]


@contextlib.contextmanager
def gated(plan: SandboxPlan) -> Iterator[None]:
    """Once the block has confined this process, its calls go through the gate, if the method has one."""
    if not plan.has_gate:
        yield
        return
    with socket.socket(socket.AF_UNIX) as gate:
        with plan.gate() as path:
            gate.connect(path)
        yield
        # Until the gate has the listener, a call on a file would wait for ever, even an import's.
        listener = _filter_calls(plan)
        gate.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [listener]))])
        os.close(listener)


def try_out(plan: SandboxPlan) -> None:
    """Confine this process, and raise OSError unless that works."""
    if plan.for_command and plan.method == "read-only-without-gate":
        raise OSError("only Python could write here, so a shell could not; give the script and not its command")
    if plan.needs_gate:
        _try_reading_a_child()
    if plan.method == "landlock":
        _try_landlock(plan)
    if plan.has_gate:
        listener = _filter_calls(plan)
        is_enough = not plan.filters_files or seccomp.can_give_files(listener)
        os.close(listener)
        if not is_enough:
            raise OSError("the kernel cannot hand a file to a waiting system call, as Linux 5.9 can")


def _filter_calls(plan: SandboxPlan) -> int:
    return seccomp.restrict(
        files=plan.filters_files,
        connections=not plan.has_own_network and (plan.for_command or not plan.network),
        datagrams=not (plan.has_own_network or plan.network),
        signals=plan.for_command,
    )


def _try_landlock(plan: SandboxPlan) -> None:
    canary = os.path.join(plan.scratch, "canary")
    open(canary, "w").close()
    restrict_writes(plan)
    try:
        open(canary, "w").close()
    except PermissionError:
        return
    raise OSError("the kernel accepted the rules and does not enforce them")


def _try_reading_a_child() -> None:
    """The gate reads the arguments of a call from the caller's memory."""
    wait, release = os.pipe()
    if not (child := os.fork()):
        os.close(release)
        os._exit(len(os.read(wait, 1)))
    try:
        open(f"/proc/{child}/mem", "rb").close()
    except PermissionError:
        raise OSError("no process may read its child's memory here; see kernel.yama.ptrace_scope") from None
    finally:
        os.close(release)
        os.close(wait)
        os.waitpid(child, 0)


def restrict_writes(plan: SandboxPlan) -> None:
    if not landlock.version():
        raise OSError("the kernel has no Landlock, or a container forbids it")
    devices = [entry.path for entry in os.scandir("/dev") if stat.S_ISCHR(entry.stat(follow_symlinks=False).st_mode)]
    landlock.restrict(plan.writable, existing=[*_SPECIAL_FILES, *devices])
