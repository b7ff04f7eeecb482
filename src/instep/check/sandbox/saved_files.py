"""Copies what was written and deleted in one sandbox, so that another can begin from it, whatever its method."""

import contextlib
import os
import shutil
import stat
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from instep.check.sandbox.layer import Layer
from instep.check.sandbox.plan import LARGEST_COPY, SHARED_MEMORY, SandboxPlan, is_within

Stamp = tuple[int, ...]  # changes whenever the file does

_FOLDER: Stamp = (stat.S_IFDIR,)
_MADE_ANEW = {"trusted.overlay.opaque", "user.overlay.opaque"}  # an overlay's marks on a folder
_TIMESTAMP_SECONDS = 0.01  # the kernel may give changes within this time the same `st_ctime`
_MOST_COPIED_ENTRIES = 500  # of one new folder; they take a tenth of a second
_RENAMED = "trusted.overlay.redirect"


@dataclass(frozen=True)
class SavedFiles:
    folder: str  # holds each file under its absolute path
    written: Mapping[str, Stamp] = field(default_factory=dict)  # a folder comes before what it holds
    deleted: frozenset[str] = frozenset()  # before any was written

    def find(self, path: str | os.PathLike[str]) -> Path:
        """Where the file that the sandbox showed under an absolute path can be read."""
        return Path(self.folder + os.fspath(path) if os.fspath(path) in self.written else path)


class LayerFiles:
    """A sandbox's files, from outside it. Make this before anything has run there."""

    def __init__(self, plan: SandboxPlan) -> None:
        self._plan = plan
        self._last = self._restored = SavedFiles("")
        self._own = {path: _stamp(status) for path, _, status in self._entries()}

    def save(self, folder: Path) -> SavedFiles:
        """Into a new folder, unless nothing has changed since the last time."""
        written, sources, deleted = {}, {}, {*self._own}
        for path, source, status in self._entries():
            is_folder = stat.S_ISDIR(status.st_mode)
            is_replaced = is_folder and bool(_marks(source) & {*_MADE_ANEW, _RENAMED})
            if is_replaced or stat.S_ISCHR(status.st_mode):  # which is how an overlay notes a deletion
                deleted.add(path)
            else:
                deleted.discard(path)
            is_file = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
            if (is_folder or is_file) and (is_replaced or self._own.get(path) != _stamp(status)):
                written[path], sources[path] = _stamp(status), source
        deleted.update(() if self._plan.is_overlay else Layer(self._plan).deleted())
        last = self._last
        if (written, deleted) != (last.written, last.deleted):
            for path, source in sources.items():
                os.makedirs(os.path.dirname(target := f"{folder}{path}"), exist_ok=True)
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    if written[path] == _FOLDER:
                        os.makedirs(target, exist_ok=True)
                    elif last.written.get(path) != written[path] or not _link(last.folder + path, target):
                        shutil.copy2(source, target, follow_symlinks=False)
            self._last = SavedFiles(str(folder), written, frozenset(deleted))
        return self._last

    def restore(self, files: SavedFiles) -> None:
        """Deletions that this sandbox has saved itself are not made again."""
        for path in sorted(files.deleted - self._last.deleted):
            if files.deleted.isdisjoint(map(str, Path(path).parents)) and (target := self._target(path)):
                _remove(target)
                if not self._plan.is_overlay:
                    Layer(self._plan).hide(path)
        # A write through a link would reach a saved file in a shared folder.
        may_link = not any(is_within(files.folder, shared) for shared in self._plan.shared)
        linked = _large_new_folders(files) if may_link else set()
        files = replace(files, written=_outside(linked, files.written))
        for path, stamp in files.written.items():
            if os.path.lexists(source := files.folder + path) and (target := self._target(path)):
                if path in linked:
                    _remove(target)
                    os.symlink(source, target)
                elif stamp == _FOLDER:
                    _make_folder(target)
                elif not _is_same(source, target):
                    _remove(target)
                    if may_link and os.lstat(source).st_size > LARGEST_COPY:
                        os.symlink(source, target)
                    else:
                        shutil.copy2(source, target, follow_symlinks=False)
        self._restore_times(files)
        self._restored = files

    def modification_times(self) -> dict[str, int]:
        """Of each file that was written, and not merely restored, in nanoseconds."""
        return {
            path: status.st_mtime_ns
            for path, source, status in self._entries()
            if stat.S_ISREG(status.st_mode)
            and self._own.get(path) != _stamp(status)
            and not (path in self._restored.written and _is_same(source, self._restored.folder + path))
        }

    def _restore_times(self, files: SavedFiles) -> None:
        """Scripts take the newest entry of a folder for their checkpoint, by any of its timestamps."""
        times: dict[str, int] = {}
        for path, stamp in reversed(list(files.written.items())):
            if stamp != _FOLDER and os.path.lexists(source := files.folder + path):
                times[path] = os.lstat(source).st_mtime_ns
            if path in times and (folder := os.path.dirname(path)) in files.written:
                times[folder] = max(times.get(folder, 0), times[path])
        newest = {os.path.dirname(path): path for path in sorted(times, key=times.__getitem__)}
        self._set_times({path: times[path] for path in times if files.written[path] == _FOLDER})
        time.sleep(_TIMESTAMP_SECONDS)
        self._set_times({path: times[path] for path in newest.values()})

    def _set_times(self, times: Mapping[str, int]) -> None:
        for path, nanoseconds in times.items():
            if target := self._target(path):
                with contextlib.suppress(OSError):
                    os.utime(target, ns=(nanoseconds, nanoseconds), follow_symlinks=False)

    def add(self, path: str, text: str, mode: int) -> None:
        """A file of instep's own, which is never saved."""
        before = {each for each, _, _ in self._entries()}
        if target := self._target(path):
            _remove(target)
            Path(target).write_text(text)
            os.chmod(target, mode)
            found = ((each, status) for each, _, status in self._entries() if each == path or each not in before)
            self._own |= {each: _stamp(status) for each, status in found}

    def _target(self, path: str) -> str | None:
        """Where a path is changed from here, with its folders made. It is never a real file."""
        plan = self._plan
        if any(is_within(path, real) or is_within(real, path) for real in (plan.scratch, *plan.shared)):
            return None
        target = plan.view + plan.root if plan.is_overlay else plan.upper_for(path)
        for name in Path(path).parent.parts[1:]:
            if os.path.islink(target := f"{target}/{name}"):  # from here it would lead out of the sandbox
                return None
            _make_folder(target)
        return f"{target}/{Path(path).name}"

    def _entries(self) -> Iterator[tuple[str, str, os.stat_result]]:
        """Each path in the layer, where it lies, and its status."""
        plan = self._plan
        for upper in dict.fromkeys([plan.upper, plan.upper_for(SHARED_MEMORY)]):
            yield from self._walk(plan.view + upper, "")

    def _walk(self, base: str, folder: str) -> Iterator[tuple[str, str, os.stat_result]]:
        plan = self._plan
        with contextlib.suppress(FileNotFoundError, PermissionError):
            for name in sorted(os.listdir(base + folder)):
                with contextlib.suppress(FileNotFoundError):
                    if (path := f"{folder}/{name}") != plan.scratch:
                        yield path, base + path, (status := os.lstat(base + path))
                        if stat.S_ISDIR(status.st_mode):
                            # The layer lacks the real files of a renamed folder.
                            yield from self._walk(
                                plan.view + plan.root if _RENAMED in _marks(base + path) else base, path
                            )


def _large_new_folders(files: SavedFiles) -> set[str]:
    """Those that hold a data set, which would take too long to copy for each launch. Each is as deep as it can be."""
    if len(files.written) <= _MOST_COPIED_ENTRIES:
        return set()
    sizes: Counter[str] = Counter()
    found = set()
    for path in reversed(list(files.written)):  # a folder comes after what it holds
        if sizes[path] > _MOST_COPIED_ENTRIES and (path in files.deleted or not os.path.lexists(path)):
            found.add(path)
        else:
            sizes[os.path.dirname(path)] += sizes[path] + 1
    return found


def _outside(folders: set[str], written: Mapping[str, Stamp]) -> dict[str, Stamp]:
    inside = tuple(f"{folder}/" for folder in folders)
    return {path: stamp for path, stamp in written.items() if not path.startswith(inside)}


def _stamp(status: os.stat_result) -> Stamp:
    if stat.S_ISDIR(status.st_mode):
        return _FOLDER
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _marks(folder: str) -> set[str]:
    try:
        return set(os.listxattr(folder))
    except OSError:
        return set()


def _link(source: str, target: str) -> bool:
    with contextlib.suppress(OSError):
        os.link(source, target, follow_symlinks=False)
        return True
    return False


def _is_same(source: str, target: str) -> bool:
    if not os.path.lexists(target):
        return False
    return len({(each.st_mode, each.st_size, each.st_mtime_ns) for each in map(os.lstat, (source, target))}) == 1


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _make_folder(path: str) -> None:
    if not _is_folder(path):
        _remove(path)
        os.mkdir(path)


def _remove(path: str) -> None:
    if _is_folder(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
