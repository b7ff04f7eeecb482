"""What `os.scandir` gives, for folders that lie partly in a layer."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator


class LayerDirEntry:
    """`os.DirEntry`, which cannot be made from Python."""

    def __init__(self, path: str, absolute: str) -> None:
        self.path, self.name, self._absolute = path, os.path.basename(path), absolute

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, kind: Callable[[int], bool], follow: bool) -> bool:
        try:
            return kind(self.stat(follow_symlinks=follow).st_mode)
        except FileNotFoundError:
            return False


class LayerScandir(contextlib.AbstractContextManager["LayerScandir"]):
    def __init__(self, entries: Iterator[LayerDirEntry]) -> None:
        self._entries = entries

    def __iter__(self) -> "LayerScandir":
        return self

    def __next__(self) -> LayerDirEntry:
        return next(self._entries)

    def close(self, *error: object) -> None:
        pass

    __exit__ = close
