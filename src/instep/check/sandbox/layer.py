"""An overlay in Python: where a path really lies, given what the launch has written and deleted so far.

All its state is on disk, so the processes of a launch share it.
"""

import contextlib
import errno
import io
import os
import posix
import shutil
import stat
import threading
from pathlib import Path
from typing import NamedTuple

import xxhash

from instep.check.sandbox.plan import LARGEST_COPY, SHARED_MEMORY, SandboxPlan, is_within
from instep.check.sandbox.seccomp import RESOLVED

_open = io.open  # `posix` and this name keep the real functions once `redirect` has replaced the others
_MAX_LINKS = 40


class ResolvedPath(NamedTuple):
    path: str  # as the script knows it: absolute, and free of links
    where: str  # where it is now, or where it would be made
    hidden: bool  # whether the real file of that name has been deleted
    altered: bool = False  # whether the kernel would find something else, by the path that was asked for


def _exists(path: str) -> bool:
    return posix.access(path, os.F_OK, dir_fd=RESOLVED, follow_symlinks=False)


def _mode(path: str) -> int:
    return posix.lstat(path, dir_fd=RESOLVED).st_mode if _exists(path) else 0


class Layer:
    def __init__(self, plan: SandboxPlan) -> None:
        self._plan = plan
        self._uppers = {plan.upper, plan.upper_for(SHARED_MEMORY)}
        self._deleted = os.path.join(plan.layer, "deleted")
        self._real = tuple(f"{each}/" for each in (plan.scratch, plan.memory, *plan.shared, "/proc", "/sys") if each)
        os.makedirs(self._deleted, exist_ok=True)

    def cwd(self) -> str:
        return self.shown(posix.getcwd())

    def shown(self, path: str) -> str:
        """A path in the layer as the script knows it. Others pass."""
        for upper in self._uppers:
            path = path.removeprefix(upper)
        return path or "/"

    def is_real(self, path: str) -> bool:
        """Whether a path is left as it is."""
        is_device = is_within(path, "/dev") and not is_within(path, SHARED_MEMORY)
        return is_device or f"{path}/".startswith(self._real)

    def find(self, path: str, follow: bool = True) -> ResolvedPath:
        path = path if path.startswith("/") else os.path.join(self.cwd(), path)
        pending = self.shown(path).split("/")[::-1]
        trail, links, altered = [ResolvedPath("", "/", False)], 0, False
        while pending:
            name = pending.pop()
            if name == ".." and len(trail) > 1:
                trail.pop()
            elif name not in ("", ".", ".."):
                resolved = self.child(trail[-1], name)
                if self.is_real(resolved.path) and resolved.path != "/dev":
                    whole = "/".join([resolved.path, *pending[::-1]])
                    return ResolvedPath(whole, whole, False, altered)
                altered = altered or resolved.altered
                if not ((follow or pending) and stat.S_ISLNK(_mode(resolved.where))):
                    trail.append(resolved)
                elif (links := links + 1) > _MAX_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                else:
                    target = posix.readlink(resolved.where, dir_fd=RESOLVED)
                    pending += target.split("/")[::-1]
                    trail = trail[:1] if target.startswith("/") else trail
        return trail[-1]._replace(altered=altered)

    def child(self, parent: ResolvedPath, name: str) -> ResolvedPath:
        path = f"{parent.path}/{name}"
        hidden = parent.hidden or _exists(self._marker(path))
        in_layer = _mode(twin := self._plan.in_layer(path))
        # A folder in both is the real one, so that the programs which the script starts in it see its files.
        real = not hidden and _exists(path) and (not in_layer or stat.S_ISDIR(in_layer))
        return ResolvedPath(path, path if real else twin, hidden, not real and (hidden or bool(in_layer)))

    def names(self, folder: ResolvedPath) -> list[str]:
        names = posix.listdir(folder.where)
        if self.is_untouched(folder):
            return names
        names += posix.listdir(self._plan.in_layer(folder.path))
        if folder.path == SHARED_MEMORY:  # a script that empties it must not find instep's own folders
            names = [name for name in names if not self.is_real(f"{folder.path}/{name}")]
        return [name for name in dict.fromkeys(names) if _exists(self.child(folder, name).where)]

    def is_untouched(self, folder: ResolvedPath) -> bool:
        """Any change in a folder, a deletion too, makes its twin in the layer."""
        return self.is_real(folder.path) or not _exists(self._plan.in_layer(folder.path))

    def writable(self, resolved: ResolvedPath, keep: bool = True) -> str:
        """Its place in the layer. A real file is copied there first; without `keep`, as an empty one."""
        if self.is_real(resolved.path):
            return resolved.where
        target = self._plan.in_layer(resolved.path)
        # Also where the parent is missing: the `mkdir` that the script ran as a program was refused.
        self._make_folders(os.path.dirname(target))
        if resolved.where != target:
            self._copy(resolved.where, target, keep)
        return target

    def for_attributes(self, resolved: ResolvedPath) -> str | None:
        """`writable`, for a change of mode or times. A real folder or a large file is not worth copying for that."""
        status = posix.lstat(resolved.where, dir_fd=RESOLVED)
        is_small = stat.S_ISREG(status.st_mode) and status.st_size <= LARGEST_COPY
        return (
            self.writable(resolved)
            if is_small or resolved.where != resolved.path or self.is_real(resolved.path)
            else None
        )

    def take_whole(self, resolved: ResolvedPath) -> str:
        """`writable`, with all that a folder holds."""
        target = self.writable(resolved)
        if resolved.where != target and stat.S_ISDIR(_mode(target)):
            for name in self.names(resolved):
                self.take_whole(self.child(resolved, name))
        return target

    def hide(self, path: str) -> None:
        if not self.is_real(path) and _exists(path):
            with _open(self._marker(path), "wb") as marker:
                marker.write(os.fsencode(path))

    def deleted(self) -> list[str]:
        """The real paths that are hidden."""
        return [os.fsdecode(path) for marker in Path(self._deleted).iterdir() if (path := marker.read_bytes())]

    def _marker(self, path: str) -> str:
        return f"{self._deleted}/{xxhash.xxh3_128_hexdigest(os.fsencode(path))}"

    def _make_folders(self, folder: str) -> None:
        if not _exists(folder):
            self._make_folders(os.path.dirname(folder))
            with contextlib.suppress(FileExistsError):
                posix.mkdir(folder)

    def _copy(self, source: str, target: str, keep: bool) -> None:
        mode = _mode(source)
        if stat.S_ISDIR(mode):
            self._make_folders(target)
            return
        # Under another name first, so that no other rank reads half of it.
        partial = f"{self._plan.upper_for(self.shown(target))}.{os.getpid()}.{threading.get_ident()}"
        if stat.S_ISLNK(mode):
            posix.symlink(posix.readlink(source), partial)
        else:
            with _open(posix.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, stat.S_IMODE(mode)), "wb") as copy:
                if keep and stat.S_ISREG(mode):
                    with _open(source, "rb") as original:
                        shutil.copyfileobj(original, copy)
            if keep and stat.S_ISREG(mode):
                status = posix.stat(source, dir_fd=RESOLVED)
                posix.utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))
        with contextlib.suppress(FileExistsError):  # another rank was first, and may have written to its copy
            posix.link(partial, target, follow_symlinks=False)
        posix.unlink(partial)
