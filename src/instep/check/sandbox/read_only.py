"""For a host with neither Landlock nor an overlay over its file systems: mounts on which every real write fails."""

import contextlib
import errno
import os

from instep.check.sandbox import linux, overlay
from instep.check.sandbox.plan import SHARED_MEMORY, SandboxPlan, is_within

_READ_ONLY, _REMOUNT, _STRICT_TIMES = 1, 32, 1 << 24
# Without root, a mount must keep these.
_KEPT_FLAGS = {"nosuid": 2, "nodev": 4, "noexec": 8, "noatime": 1024, "nodiratime": 2048, "relatime": 1 << 21}
_OUT_OF_REACH = (errno.EACCES, errno.ENOENT, errno.ENOTCONN, errno.ESTALE)  # for the script too


def build(plan: SandboxPlan) -> None:
    """Move this process into new namespaces. It takes no call that Linux 3.10 lacks."""
    overlay.leave_namespaces(plan.has_own_network)
    linux.mount("none", "/", flags=linux.RECURSIVE | linux.PRIVATE)
    has_own_memory = not plan.has_gate and os.path.isdir(SHARED_MEMORY)
    if has_own_memory:
        _renew_shared_memory()
    for folder in plan.writable:
        linux.mount(folder, folder, flags=linux.BIND | linux.RECURSIVE)
    for point, (_, options) in overlay.mounts().items():
        is_writable = any(is_within(point, each) for each in ("/proc", *plan.writable))
        if not (is_writable or "ro" in options or (has_own_memory and point == SHARED_MEMORY)):
            _protect(point, options)
    if not os.statvfs(plan.likely[0]).f_flag & os.ST_RDONLY:
        raise OSError(f"{plan.likely[0]} could not be made read-only")


def _protect(point: str, options: list[str]) -> None:
    flags = sum(_KEPT_FLAGS.get(each, 0) for each in options)
    flags |= 0 if {"noatime", "relatime"} & {*options} else _STRICT_TIMES
    try:
        linux.mount("none", point, flags=linux.BIND | _REMOUNT | _READ_ONLY | flags)
    except OSError as error:
        # A mount that a later one hides is no mount point any more, and the later one is in the table too.
        if error.errno not in (*_OUT_OF_REACH, errno.EINVAL):
            raise OSError(f"{point} cannot be made read-only: {error.strerror}") from error


def _renew_shared_memory() -> None:
    """Without a gate, semaphores and shared tensors need a /dev/shm of their own. It shows the real files."""
    real = os.open(SHARED_MEMORY, os.O_PATH)
    entries = [
        each for each in os.scandir(SHARED_MEMORY) if not each.is_symlink() and (each.is_dir() or each.is_file())
    ]
    linux.mount("tmpfs", SHARED_MEMORY, "tmpfs")
    for entry in entries:
        with contextlib.suppress(FileNotFoundError):
            os.mkdir(entry.path) if entry.is_dir() else os.close(os.open(entry.path, os.O_CREAT))
            linux.mount(f"/proc/self/fd/{real}/{entry.name}", entry.path, flags=linux.BIND | linux.RECURSIVE)
    os.close(real)
