"""Notices, inside a launch, the checkpoints that it resumes from, the hosts that it asks for and what it downloads."""

import contextlib
import errno
import ipaddress
import os
import socket
import sys
from collections.abc import Callable, Mapping
from itertools import takewhile
from types import ModuleType
from typing import Any

import wrapt

from instep.check.sandbox import downloads, notes
from instep.check.sandbox.plan import SHARED_MEMORY, SandboxPlan, is_within
from instep.instrument import user_code
from instep.torch_compat import patch

_DOWNLOADERS = ("download", "urlretrieve")  # parts of functions' names


def install(plan: SandboxPlan) -> None:
    sys.addaudithook(_downloads(plan) if plan.network else _hosts(plan))
    checkpoints = _Checkpoints(plan)
    wrapt.register_post_import_hook(checkpoints.watch_torch, "torch")
    wrapt.register_post_import_hook(checkpoints.watch_safetensors, "safetensors.torch")
    wrapt.register_post_import_hook(checkpoints.watch_shards, "torch.distributed.checkpoint")


def is_local(host: Any) -> bool:
    if host in (None, "", "localhost", socket.gethostname()):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def _hosts(plan: SandboxPlan) -> Callable[[str, tuple[Any, ...]], None]:
    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in ("socket.getaddrinfo", "socket.gethostbyname"):
            host = args[0]
        elif event == "socket.connect" and isinstance(args[1], tuple):
            host = args[1][0]
        else:
            if event == "socket.connect" and plan.method == "read-only-without-gate":
                _refuse_a_service(plan, os.fsdecode(args[1]))
            return
        host = os.fsdecode(host) if isinstance(host, bytes) else host
        if not is_local(host):
            notes.write(plan.notes, notes.Refused(str(host)))
            # The kernel refuses it too, but a name could still be looked up through a local service.
            raise OSError(errno.ENETUNREACH, f"Network is unreachable: instep check keeps the script from {host}")

    return hook


def _refuse_a_service(plan: SandboxPlan, path: str) -> None:
    """A read-only mount leaves a socket file open to connections."""
    if not (path.startswith("\0") or is_within(path, plan.scratch)):
        raise ConnectionRefusedError(errno.ECONNREFUSED, f"instep check keeps the script from {path}")


def _downloads(plan: SandboxPlan) -> Callable[[str, tuple[Any, ...]], None]:
    """A file is a download if a downloader writes it in a process that has connected to something."""
    connected = False

    def hook(event: str, args: tuple[Any, ...]) -> None:
        nonlocal connected
        connected = connected or (event == "socket.connect" and isinstance(args[1], tuple))
        if event == "open" and connected and args[2] & (os.O_WRONLY | os.O_RDWR):
            path = args[0]
        elif event == "os.rename" and connected:
            path = args[1]
        else:
            return
        if not isinstance(path, int) and _is_downloading():
            path = (
                os.path.realpath(os.fsdecode(path)).removeprefix(plan.upper).removeprefix(plan.upper_for(SHARED_MEMORY))
            )
            if not is_within(path, plan.scratch):
                notes.write(plan.notes, notes.Downloaded(path))

    return hook


def _is_downloading() -> bool:
    """Only the libraries beneath the user's code count: a `download_and_train` also writes checkpoints."""
    codes = (frame.f_code for frame in user_code.frames() if not user_code.is_own_file(frame.f_code.co_filename))
    names = (code.co_name for code in takewhile(lambda code: not user_code.is_user_file(code.co_filename), codes))
    return any(part in name.lower() for name in names for part in _DOWNLOADERS)


class _Checkpoints:
    """Data is often kept in the same formats, so a file counts only once a state from it is loaded into something."""

    def __init__(self, plan: SandboxPlan) -> None:
        self._plan = plan
        self._pending: notes.Resumed | None = None

    def watch_torch(self, torch: ModuleType) -> None:
        patch.wrap(torch, "load", self._read)
        for owner in torch.nn.Module, torch.optim.Optimizer:
            patch.wrap(owner, "load_state_dict", self._take)

    def watch_safetensors(self, module: ModuleType) -> None:
        patch.wrap(module, "load_file", self._read)

    def watch_shards(self, module: ModuleType) -> None:
        def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            folder = kwargs.get("checkpoint_id") or getattr(kwargs.get("storage_reader"), "path", None)
            if folder and self._old(os.path.join(folder, ".metadata")):
                notes.write(self._plan.notes, notes.Resumed(os.path.abspath(folder), user_code.user_place()))
            return original(*args, **kwargs)

        patch.wrap(module, "load", load)

    def _read(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loaded = original(*args, **kwargs)
        source = args[0] if args else kwargs.get("f", kwargs.get("filename"))
        if not isinstance(source, str | os.PathLike):
            source = getattr(source, "path", None) or getattr(source, "name", None)
        if isinstance(source, str | os.PathLike) and _may_hold_state(loaded):
            path = self._old(source)
            self._pending = notes.Resumed(path, user_code.user_place()) if path else None
        return loaded

    def _take(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._pending:
            notes.write(self._plan.notes, self._pending)
            self._pending = None
        return original(*args, **kwargs)

    def _old(self, path: Any) -> str | None:
        with contextlib.suppress(OSError):
            caches = self._plan.downloads, *downloads.hubs()  # pretrained weights are where a run starts
            downloaded = any(is_within(os.path.realpath(path), cache) for cache in caches)
            if os.stat(path).st_mtime < self._plan.started and not downloaded:
                return os.path.abspath(path)
        return None


def _may_hold_state(loaded: Any) -> bool:
    """A state dict, whose keys name parameters, or something that holds one."""
    if isinstance(loaded, Mapping):
        named = any(str(key).endswith(("weight", "bias", "param_groups")) or "." in str(key) for key in loaded)
        return named or any(isinstance(value, Mapping) and _may_hold_state(value) for value in loaded.values())
    if isinstance(loaded, tuple | list):
        return any(isinstance(value, Mapping) and _may_hold_state(value) for value in loaded[:8])
    return hasattr(loaded, "state_dict")
