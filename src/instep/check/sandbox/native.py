"""Carries out, on a launch's `Layer`, the file system calls of native code and of other programs.

Under Landlock a system call filter holds each such call up. One that the layer has no bearing on goes on to the kernel.
The others are made here, by a thread that Landlock confines as it does the launch, so no mistake reaches a real file.
Read-only mounts use the same filter, on a kernel that has no Landlock for that thread.
"""

import contextlib
import ctypes
import errno
import os
import posix
import re
import stat
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from instep.check.sandbox import landlock, linux, seccomp
from instep.check.sandbox.layer import Layer, ResolvedPath
from instep.check.sandbox.linux import AT_CWD
from instep.check.sandbox.plan import SandboxPlan, is_within
from instep.check.sandbox.redirect import WRITING, Files
from instep.check.sandbox.seccomp import HeldCall

_NO_FOLLOW, _REMOVE_FOLDER, _FOLLOW = 0x100, 0x200, 0x400  # the AT_ flags
_NO_REPLACE = 1
_OWN_VIEW = "/proc"  # which means something else to each process, as an empty path does
_STATX_BYTES, _TWO_TIMES_BYTES = 256, 32
_SHELL_SCRIPT = re.compile(rb"#!.*\b(ba|da)?sh\b")
_LONGEST_FIRST_LINE = 256  # as the kernel reads it
_ENTRY = struct.Struct("QqHB")  # struct linux_dirent64, up to its name

# Each older call as the one that has superseded it.
_SUPERSEDED: dict[str, Callable[..., tuple[Any, ...]]] = {
    "open": lambda path, flags, mode, *_: ("openat", AT_CWD, path, flags, mode),
    "creat": lambda path, mode, *_: ("openat", AT_CWD, path, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, mode),
    "stat": lambda path, into, *_: ("newfstatat", AT_CWD, path, into, 0),
    "lstat": lambda path, into, *_: ("newfstatat", AT_CWD, path, into, _NO_FOLLOW),
    "access": lambda path, mode, *_: ("faccessat2", AT_CWD, path, mode, 0),
    "faccessat": lambda folder, path, mode, *_: ("faccessat2", folder, path, mode, 0),
    "readlink": lambda *rest: ("readlinkat", AT_CWD, *rest),
    "chmod": lambda *rest: ("fchmodat", AT_CWD, *rest),
    "fchmod": lambda handle, mode, *_: ("fchmodat", handle, 0, mode),
    "mkdir": lambda *rest: ("mkdirat", AT_CWD, *rest),
    "unlink": lambda path, *_: ("unlinkat", AT_CWD, path, 0),
    "rmdir": lambda path, *_: ("unlinkat", AT_CWD, path, _REMOVE_FOLDER),
    "rename": lambda old, new, *_: ("renameat2", AT_CWD, old, AT_CWD, new, 0),
    "renameat": lambda *given: ("renameat2", *given[:4], 0),
    "link": lambda old, new, *_: ("linkat", AT_CWD, old, AT_CWD, new, 0),
    "symlink": lambda text, new, *_: ("symlinkat", text, AT_CWD, new),
}


class NativeCalls:
    """Each method that is named after a system call takes its arguments, and returns what `answer` does."""

    def __init__(self, plan: SandboxPlan) -> None:
        self.refused: list[str] = []  # what could not be done, as in "run /path"
        self._layer, self._writable = Layer(plan), plan.writable
        self._real_folders = [plan.scratch, *plan.writable]
        self._is_for_command = plan.for_command
        self._files = Files(self._layer)
        # A thread of its own, since one that is confined may not read the memory of the launch's processes.
        self._is_confined = plan.method != "read-only"
        confine = partial(landlock.restrict, plan.writable) if self._is_confined else None
        self._confined = ThreadPoolExecutor(1, "instep-layer", confine)
        self._unlisted: dict[tuple[str, str], list[bytes]] = {}  # by descriptor and folder, the entries still to come

    def close(self) -> None:
        self._confined.shutdown()

    def answer(self, call: HeldCall) -> int | None:
        """The call's result, or None where the kernel is to make it. OSError is the call's error."""
        name, *arguments = (
            _SUPERSEDED[call.name](*call.arguments) if call.name in _SUPERSEDED else (call.name, *call.arguments)
        )
        return getattr(self, name)(call, *arguments)

    def openat(self, call: HeldCall, folder: int, path: int, flags: int, mode: int, *_: int) -> int | None:
        if flags & os.O_DIRECTORY:
            self._forget_closed_folders()
        resolved = self._find(call, folder, path, follow=not flags & os.O_NOFOLLOW)
        if not (resolved.altered or (flags & WRITING and not self._layer.is_real(resolved.path))):
            return None
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISFIFO(posix.lstat(resolved.where).st_mode):  # opening it would wait for a call that waits for us
                self._refuse(f"open the named pipe {resolved.path}")
        flags = ctypes.c_int(flags & ~os.O_PATH).value  # such a descriptor cannot be handed over
        handle = self._change(self._files.open_descriptor, posix.open, resolved.path, flags, _permissions(mode))
        try:
            return call.give(handle, close_on_exec=bool(flags & os.O_CLOEXEC))
        finally:
            os.close(handle)

    def newfstatat(self, call: HeldCall, folder: int, path: int, into: int, flags: int, *_: int) -> int | None:
        if not (resolved := self._find(call, folder, path, follow=not flags & _NO_FOLLOW)).altered:
            return None
        status = ctypes.create_string_buffer(seccomp.calls().stat_bytes)
        _system_call("newfstatat", resolved, status, flags)
        call.write(into, status.raw)
        return 0

    def statx(self, call: HeldCall, folder: int, path: int, flags: int, mask: int, into: int, *_: int) -> int | None:
        if not (resolved := self._find(call, folder, path, follow=not flags & _NO_FOLLOW)).altered:
            return None
        status = ctypes.create_string_buffer(_STATX_BYTES)
        _system_call("statx", resolved, flags, mask, status)
        call.write(into, status.raw)
        return 0

    def faccessat2(self, call: HeldCall, folder: int, path: int, mode: int, flags: int, *_: int) -> int | None:
        resolved = self._find(call, folder, path, follow=not flags & _NO_FOLLOW)
        return _system_call("faccessat2", resolved, mode, flags) if resolved.altered else None

    def readlinkat(self, call: HeldCall, folder: int, path: int, into: int, size: int, *_: int) -> int | None:
        if not (resolved := self._find(call, folder, path, follow=False)).altered:
            return None
        return call.write(into, posix.readlink(os.fsencode(resolved.where))[:size])

    def mkdirat(self, call: HeldCall, folder: int, path: int, mode: int, *_: int) -> int | None:
        resolved = self._find(call, folder, path, follow=False)
        return self._change_names(lambda path: self._files.make(posix.mkdir, path, _permissions(mode)), resolved)

    def unlinkat(self, call: HeldCall, folder: int, path: int, flags: int, *_: int) -> int | None:
        remove = posix.rmdir if flags & _REMOVE_FOLDER else posix.unlink
        resolved = self._find(call, folder, path, follow=False)
        return self._change_names(lambda path: self._files.remove(remove, path), resolved)

    def symlinkat(self, call: HeldCall, text: int, folder: int, path: int, *_: int) -> int | None:
        target, resolved = call.text(text), self._find(call, folder, path, follow=False)
        return self._change_names(lambda path: self._files.symlink(posix.symlink, target, path), resolved)

    def linkat(self, call: HeldCall, folder: int, old: int, to: int, new: int, flags: int, *_: int) -> int | None:
        paths = self._find(call, folder, old, follow=bool(flags & _FOLLOW)), self._find(call, to, new, follow=False)
        return self._change_names(lambda *names: self._files.link(posix.link, *names), *paths)

    def renameat2(self, call: HeldCall, folder: int, old: int, to: int, new: int, flags: int, *_: int) -> int | None:
        def rename(source: str, target: str) -> None:
            if ctypes.c_int(flags).value & ~_NO_REPLACE:
                raise OSError(errno.EINVAL, "as on a file system that cannot exchange files")
            if flags & _NO_REPLACE and os.path.lexists(paths[1].where):
                raise OSError(errno.EEXIST, target)
            self._files.rename(posix.rename, source, target)

        paths = self._find(call, folder, old, follow=False), self._find(call, to, new, follow=False)
        return self._change_names(rename, *paths)

    def fchmodat(self, call: HeldCall, folder: int, path: int, mode: int, *_: int) -> int:
        return self._change_attributes(call, folder, path, True, lambda own: os.chmod(own, _permissions(mode)))

    def utimensat(self, call: HeldCall, folder: int, path: int, times: int, flags: int, *_: int) -> int:
        def change(own: str) -> None:
            linux.call("utimensat", AT_CWD, own.encode(), call.read(times, _TWO_TIMES_BYTES) if times else None, 0)

        return self._change_attributes(call, folder, path, not flags & _NO_FOLLOW, change)

    def getdents64(self, call: HeldCall, handle: int, into: int, size: int, *_: int) -> int | None:
        descriptor = call.descriptor(handle)
        key = descriptor, os.readlink(descriptor)
        if key not in self._unlisted:
            if self._layer.is_real(key[1]) or self._layer.is_untouched(folder := self._layer.find(key[1])):
                return None
            if call.position(handle):  # the kernel has begun the listing, before the folder was changed
                return None
            self._unlisted[key] = self._entries(folder)
        entries, chunk = self._unlisted[key], b""
        while entries and len(chunk) + len(entries[-1]) <= ctypes.c_uint(size).value:
            chunk += entries.pop()
        return call.write(into, chunk)

    def chdir(self, call: HeldCall, path: int, *_: int) -> None:
        if resolved := self._beyond_the_kernel(call, path):
            self._refuse(f"change into {resolved.path}")

    def execve(self, call: HeldCall, path: int, *_: int) -> None:
        if resolved := self._beyond_the_kernel(call, path):
            if self._is_for_command and _is_shell_script(resolved.where):
                raise OSError(errno.ENOEXEC, "so that the calling shell reads the script itself")
            self._refuse(f"run {resolved.path}")

    def _find(self, call: HeldCall, folder: int, address: int, follow: bool = True) -> ResolvedPath:
        """An unconfined thread must not follow a link out of a folder that is really writable, such as $TMPDIR."""
        resolved = self._find_in_layer(call, folder, address, follow)
        if self._is_confined or not any(is_within(resolved.path, each) for each in self._real_folders):
            return resolved
        parent, name = (resolved.path, "") if follow else os.path.split(resolved.path.rstrip("/"))
        path = os.path.normpath(os.path.join(os.path.realpath(parent), name))
        return resolved if self._layer.is_real(path) else self._layer.find(path, follow)._replace(altered=True)

    def _find_in_layer(self, call: HeldCall, folder: int, address: int, follow: bool) -> ResolvedPath:
        path = call.text(address)
        if not path or (path.startswith("/") and "/../" not in path and self._layer.is_real(path)):
            return ResolvedPath(path or _OWN_VIEW, path, False)
        if path.startswith("/"):
            return self._layer.find(path, follow)
        base = os.readlink(call.descriptor(folder))
        resolved = self._layer.find(f"{base}/{path}", follow)
        # From a folder of the layer, the kernel would take ".." to another.
        return resolved._replace(altered=True) if self._layer.shown(base) != base else resolved

    def _change(self, action: Callable[..., Any], *args: Any) -> Any:
        return self._confined.submit(action, *args).result()

    def _change_names(self, action: Callable[..., None], *paths: ResolvedPath) -> int | None:
        if all(self._layer.is_real(resolved.path) and not resolved.altered for resolved in paths):
            return None
        if any(is_within(resolved.path, _OWN_VIEW) for resolved in paths):
            return None
        self._change(action, *(resolved.path or "/" for resolved in paths))
        return 0

    def _change_attributes(
        self, call: HeldCall, folder: int, path: int, follow: bool, change: Callable[[str], None]
    ) -> int:
        """Landlock would not stop this, so the file is opened first, and changed only if it is the launch's."""
        where = call.descriptor(folder)
        if path:
            resolved = self._find(call, folder, path, follow)
            where = "" if is_within(resolved.path, _OWN_VIEW) else self._change(self._layer.for_attributes, resolved)
        if where:
            handle = os.open(where, os.O_PATH | (0 if follow else os.O_NOFOLLOW))
            try:
                own = f"/proc/self/fd/{handle}"
                if any(is_within(os.readlink(own), each) for each in self._writable):
                    change(own)
            finally:
                os.close(handle)
        return 0

    def _beyond_the_kernel(self, call: HeldCall, path: int) -> ResolvedPath | None:
        """For a call that no other process can make for the caller: what it names, unless the kernel finds that too."""
        if not (resolved := self._find(call, AT_CWD, path)).altered:
            return None
        posix.lstat(resolved.where)
        given = os.path.join(os.readlink(call.descriptor(AT_CWD)), call.text(path))
        return None if os.path.realpath(given) == resolved.where else resolved

    def _refuse(self, what: str) -> None:
        self.refused.append(what)
        raise OSError(errno.EACCES, what)

    def _entries(self, folder: ResolvedPath) -> list[bytes]:
        """The last comes first. Their type is left unknown, which has the reader ask `stat`."""
        entries = []
        for number, name in enumerate([".", "..", *self._layer.names(folder)], 1):
            text = os.fsencode(name)
            length = (_ENTRY.size + len(text) + 8) // 8 * 8
            entries.append((_ENTRY.pack(number, number, length, 0) + text).ljust(length, b"\0"))
        return entries[::-1]

    def _forget_closed_folders(self) -> None:
        for descriptor, folder in list(self._unlisted):
            with contextlib.suppress(OSError):
                if os.readlink(descriptor) == folder:
                    continue
            del self._unlisted[descriptor, folder]


def _is_shell_script(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as program:
        return bool(_SHELL_SCRIPT.match(program.readline(_LONGEST_FIRST_LINE)))


def _permissions(argument: int) -> int:
    return argument & 0o7777


def _system_call(name: str, resolved: ResolvedPath, *arguments: Any) -> int:
    return linux.call("syscall", seccomp.calls().files[name], AT_CWD, os.fsencode(resolved.where), *arguments)
