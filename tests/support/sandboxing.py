"""Runs functions inside a sandbox, as this user or as one without privileges, in forks of this process."""

import ctypes
import os
import stat
import sys
import tempfile
from pathlib import Path

import pytest
from support.forking import forked

import instep
from instep.check.sandbox import Sandbox, enter, linux, overlay

USER = 12345  # not 65534, which is how a user namespace shows every user that it has no name for
_SET_DUMPABLE = 4


def inside(box, work, *arguments, ranks=1):
    def rank():
        os.environ.update(box.environment)
        enter()
        return work(*arguments)

    results = forked(rank, ranks)
    return results if ranks > 1 else results[0]


def driving(test, folder, unprivileged=False, memory_at=()):
    """Run `test()` in a process of its own, with `folder` for its home. It may return a reason to skip.

    `memory_at` are folders over which it gets an empty file system of 16 MiB.
    """

    def driver():
        if memory_at or (unprivileged and os.geteuid() == 0):
            _own_mounts()
        for path in memory_at:
            linux.mount("tmpfs", str(path), "tmpfs", options="size=16m,mode=1777")
        if unprivileged and os.geteuid() == 0:
            _open_the_way(folder)
            _give_up_root()
        os.chdir(folder)
        os.environ.update(HOME=str(folder), XDG_CACHE_HOME=str(folder / "cache"))
        for name in "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME":
            os.environ.pop(name, None)
        return test()

    if reason := forked(driver, seconds=500)[0]:
        pytest.skip(reason)


def launch(work, *arguments, **settings):
    with Sandbox(**settings) as box:
        return inside(box, work, *arguments)


def state_of(folder):
    """Everything about the files in a folder that a script could change."""
    state = {}
    for path in [folder, *Path(folder).rglob("*")]:
        status = os.lstat(path)
        content = path.read_bytes() if stat.S_ISREG(status.st_mode) else path.is_symlink() and os.readlink(path)
        state[str(path)] = content, status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns, status.st_nlink
    return state


def _own_mounts():
    overlay.leave_namespaces(own_network=False)
    linux.mount("none", "/", flags=linux.RECURSIVE | linux.PRIVATE)


def _open_the_way(folder):
    """Python itself may lie in root's home, so this process gets a view in which the way there is open."""
    needed = [Path(each).resolve() for each in (sys.base_prefix, sys.prefix, Path(instep.__file__).parents[1], folder)]
    handles = {path: os.open(path, os.O_PATH) for path in needed}
    for path, handle in handles.items():
        closed = next((each for each in path.parents[::-1] if each.exists() and not each.stat().st_mode & 1), None)
        if closed:
            linux.mount("tmpfs", str(closed), "tmpfs", options="mode=755")
        if not path.exists():
            path.mkdir(parents=True)
            linux.mount(f"/proc/self/fd/{handle}", str(path), flags=linux.BIND | linux.RECURSIVE)
    for path in [folder, *folder.rglob("*")]:
        if not path.name.startswith("foreign"):
            os.lchown(path, USER, USER)


def _give_up_root():
    os.setgroups([])
    os.setgid(USER)
    os.setuid(USER)
    ctypes.CDLL(None).prctl(_SET_DUMPABLE, 1, 0, 0, 0)
    tempfile.tempdir = None
