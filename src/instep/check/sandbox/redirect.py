"""Sends Python's file functions, and the native writers that training scripts use, through a `Layer`.

Under Landlock this spares them the slower way through `native`. With --no-sandbox it is all that there is.
"""

import builtins
import contextlib
import errno
import functools
import glob
import io
import os
import pkgutil
import posix
import signal
import stat
import subprocess
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import wrapt

from instep.check.sandbox.entries import LayerDirEntry, LayerScandir
from instep.check.sandbox.layer import Layer, ResolvedPath
from instep.check.sandbox.plan import SandboxPlan, is_within
from instep.check.sandbox.seccomp import RESOLVED
from instep.torch_compat import patch

Original = Callable[..., Any]

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# Functions that open a file in native code: module, then (owner, function, position and keyword of the path, use).
_NATIVE = {
    "torch": [
        ("", "save", 1, "f", "replace"),
        ("", "load", 0, "f", "read"),
        ("jit", "save", 1, "f", "replace"),
        ("jit", "load", 0, "f", "read"),
        ("jit.RecursiveScriptModule", "save", 1, "f", "replace"),
        ("distributed.FileStore", "__init__", 1, "file_name", "replace"),
    ],
    "safetensors.torch": [("", "serialize_file", 1, "filename", "replace"), ("", "safe_open", 0, "filename", "read")],
    "safetensors": [("", "safe_open", 0, "filename", "read")],
    "sqlite3": [("", "connect", 0, "database", "change")],
    "h5py": [("File", "__init__", 1, "name", "by mode")],
    "cv2": [("", "imwrite", 0, "filename", "replace"), ("", "imread", 0, "filename", "read")],
    "tokenizers": [("Tokenizer", "save", 1, "path", "replace")],
    "pyarrow": [("", "memory_map", 0, "path", "read"), ("", "OSFile", 0, "path", "by mode")],
}


def install(plan: SandboxPlan) -> None:
    files = Files(Layer(plan))
    patch.wrap(io, "open", files.open_file)
    patch.replace(builtins, "open", _NotAMethod("io:open"))
    patch.replace(io, "open", builtins.open)
    arounds: dict[tuple[str, ...], Callable[..., Any]] = {
        ("open",): files.open_descriptor,
        ("stat", "access", "statvfs"): files.reading(follow=True),
        ("lstat", "readlink"): files.reading(follow=False),
        ("chmod", "chown", "utime"): files.changing_attributes,
        ("truncate",): files.truncate,
        ("mkdir", "mkfifo"): files.make,
        ("unlink", "remove", "rmdir"): files.remove,
        ("rename", "replace"): files.rename,
        ("symlink",): files.symlink,
        ("link",): files.link,
        ("listdir",): files.listdir,
        ("scandir",): files.scandir,
        ("chdir",): files.chdir,
        ("getcwd",): lambda original: files.layer.cwd(),
    }
    for names, around in arounds.items():
        for name in names:
            patch.wrap(os, name, around)
            patch.replace(os, name, _NotAMethod(f"os:{name}"))
    # From Python 3.13 on, `Path.glob` keeps the functions that it found when it was imported.
    for kind in (each for each in vars(glob).values() if isinstance(each, type)):
        for name in ("lstat", "scandir"):
            if getattr(kind, name, None) is getattr(posix, name):
                patch.replace(kind, name, getattr(os, name))
    patch.wrap(subprocess.Popen, "__init__", files.start_program)
    patch.wrap(signal, "signal", _handle_signal)
    for module, functions in _NATIVE.items():
        wrapt.register_post_import_hook(functools.partial(files.redirect_native, functions), module)


def _handle_signal(original: Original, signalnum: int, handler: Any) -> Any:
    """A call that waits for the gate would fail if a DataLoader's worker ended just then. This restarts it."""
    previous = original(signalnum, handler)
    if signalnum == signal.SIGCHLD:
        signal.siginterrupt(signalnum, False)
    return previous


class _NotAMethod:
    """Like the built-in that it stands for, it does not bind when a class keeps it as an attribute."""

    def __init__(self, name: str) -> None:
        self._name, self._function = name, pkgutil.resolve_name(name)
        functools.update_wrapper(self, self._function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), path)


class Files:
    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self._folders: dict[int, str] = {}  # open descriptors, for calls relative to them

    def find(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> ResolvedPath:
        if isinstance(path, int):
            return self.layer.find(self._folders.get(path, f"/dev/fd/{path}"))
        if not os.fspath(path):
            raise _error(errno.ENOENT, path)
        base = "" if dir_fd is None else self._folders.get(dir_fd, f"/dev/fd/{dir_fd}")
        return self.layer.find(os.path.join(base, os.fsdecode(path)), follow)

    def open_file(self, original: Original, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, int) or kwargs.get("opener"):
            return original(file, mode, *args, **kwargs)
        # As an opener, so that the file keeps the name that the script gave it.
        return original(file, mode, *args, **kwargs | {"opener": lambda path, flags: os.open(path, flags, 0o666)})

    def open_descriptor(
        self, original: Original, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None
    ) -> int:
        resolved = self.find(path, dir_fd, follow=not flags & os.O_NOFOLLOW)
        where = self.layer.writable(resolved, keep=not flags & os.O_TRUNC) if flags & WRITING else resolved.where
        with _named(path):
            handle = original(where, flags, mode, dir_fd=RESOLVED)
        self._folders[handle] = resolved.path or "/"
        return handle

    def reading(self, follow: bool) -> Original:
        def around(original: Original, path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> Any:
            if isinstance(path, int) or not os.fspath(path):
                return original(path, *args, **kwargs)
            resolved = self.find(path, dir_fd, follow and kwargs.get("follow_symlinks", True))
            if original is not posix.statvfs:
                kwargs["dir_fd"] = RESOLVED
            with _named(path):
                return original(resolved.where, *args, **kwargs)

        return around

    def changing_attributes(self, original: Original, path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> None:
        resolved = self.find(path, dir_fd, kwargs.get("follow_symlinks", True))
        with _named(path):
            if where := self.layer.for_attributes(resolved):
                original(where, *args, **kwargs)

    def truncate(self, original: Original, path: Any, length: int) -> None:
        with open(path, "r+b", closefd=not isinstance(path, int)) as file:
            file.truncate(length)

    def make(self, original: Original, path: Any, mode: int = 0o777, *, dir_fd: Any = None) -> None:
        with _named(path):
            original(self._vacant(path, dir_fd), mode)

    def remove(self, original: Original, path: Any, *, dir_fd: Any = None) -> None:
        resolved = self.find(path, dir_fd, follow=False)
        with _named(path):
            if original is posix.rmdir and self.layer.names(resolved):
                raise _error(errno.ENOTEMPTY, path)
            original(self.layer.writable(resolved, keep=False))
        self.layer.hide(resolved.path)

    def rename(self, original: Original, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        source, target = self.find(src, src_dir_fd, follow=False), self.find(dst, dst_dir_fd, follow=False)
        with _named(src):
            is_folder = stat.S_ISDIR(posix.lstat(source.where).st_mode)
        if source.path != target.path:
            # Refused here, before the target has been emptied to make way.
            if is_within(target.path, source.path):
                raise _error(errno.EINVAL, dst)
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISDIR(posix.lstat(target.where).st_mode) != is_folder:
                    raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, dst)
                if is_folder and self.layer.names(target):
                    raise _error(errno.ENOTEMPTY, dst)
            original(self.layer.take_whole(source), self.layer.writable(target, keep=False))
            self.layer.hide(source.path)
            self.layer.hide(target.path)

    def symlink(
        self, original: Original, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: Any = None
    ) -> None:
        original(src, self._vacant(dst, dir_fd))

    def link(self, original: Original, src: Any, dst: Any, **kwargs: Any) -> None:
        source = self.layer.writable(self.find(src, kwargs.get("src_dir_fd")))
        original(source, self._vacant(dst, kwargs.get("dst_dir_fd")))

    def listdir(self, original: Original, path: Any = None) -> list[Any]:
        with _named(path):
            names = self.layer.names(self.find("." if path is None else path))
        return [os.fsencode(name) for name in names] if isinstance(path, bytes) else names

    def scandir(self, original: Original, path: Any = None) -> Any:
        path = "." if path is None else path
        folder = self.find(path)
        direct = isinstance(path, str) and os.path.normpath(os.path.join(posix.getcwd(), path)) == folder.where
        if direct and self.layer.is_untouched(folder):
            return original(path)  # many times faster, which counts for a folder of images
        with _named(path):
            names = self.layer.names(folder)
        shown = "" if isinstance(path, int) else os.fsdecode(path)
        return LayerScandir(LayerDirEntry(os.path.join(shown, name), f"{folder.path}/{name}") for name in names)

    def chdir(self, original: Original, path: Any) -> None:
        with _named(path):
            original(self.find(path).where)

    def start_program(self, original: Original, /, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("cwd") and (folder := self.find(kwargs["cwd"])).altered:
            kwargs["cwd"] = folder.where
        original(*args, **kwargs)

    def redirect_native(self, functions: list[tuple[str, str, int, str, str]], module: ModuleType) -> None:
        for owner, name, position, keyword, use in functions:
            # Where a release has moved one, it is left to `native`.
            with contextlib.suppress(AttributeError, TypeError):
                found = functools.reduce(getattr, filter(None, owner.split(".")), module)
                patch.wrap(found, name, functools.partial(self._call_native, position, keyword, use))

    def _call_native(
        self, position: int, keyword: str, use: str, original: Original, /, *args: Any, **kwargs: Any
    ) -> Any:
        if use == "by mode":
            mode = args[position + 1] if len(args) > position + 1 else kwargs.get("mode", "r")
            use = "read" if mode in ("r", "rb") else "change"

        def moved(path: Any) -> Any:
            if not isinstance(path, str | os.PathLike) or str(path).startswith((":memory:", "file:")) or not str(path):
                return path
            resolved = self.find(path)
            return resolved.where if use == "read" else self.layer.writable(resolved, keep=use == "change")

        if len(args) > position:
            return original(*args[:position], moved(args[position]), *args[position + 1 :], **kwargs)
        return original(*args, **{key: moved(value) if key == keyword else value for key, value in kwargs.items()})

    def _vacant(self, path: Any, dir_fd: int | None) -> str:
        resolved = self.find(path, dir_fd, follow=False)
        if posix.access(resolved.where, os.F_OK, follow_symlinks=False):
            raise _error(errno.EEXIST, path)
        return self.layer.writable(resolved)


@contextlib.contextmanager
def _named(path: Any) -> Iterator[None]:
    """Errors name the path that the script gave."""
    try:
        yield
    except OSError as error:
        error.filename = os.fspath(path) if isinstance(path, os.PathLike) else path
        raise
