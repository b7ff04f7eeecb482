"""The interface on which gloo reaches other hosts, in a job that was set up for NCCL alone."""

import os
import socket
from contextlib import suppress

import psutil

_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_interface() -> None:
    """Gloo listens on what the host's name resolves to. Where that is loopback, it gets NCCL's interface instead."""
    one_host = os.environ.get("LOCAL_WORLD_SIZE") in (None, os.environ.get("WORLD_SIZE"))
    if _VARIABLE in os.environ or one_host or not _own_address().startswith("127."):
        return
    states = psutil.net_if_stats()
    usable = [
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(each.family == socket.AF_INET and not each.address.startswith("127.") for each in addresses)
        and name in states
        and states[name].isup
    ]
    if chosen := [name for name in usable if _suits_nccl(name)]:
        os.environ[_VARIABLE] = chosen[0]


def _own_address() -> str:
    with suppress(OSError):
        return socket.gethostbyname(socket.gethostname())
    return "127.0.0.1"  # gloo falls back to it too


def _suits_nccl(name: str) -> bool:
    """The variable lists prefixes, or whole names after `=`, and excludes them after `^`."""
    setting = os.environ.get("NCCL_SOCKET_IFNAME") or "^docker,virbr"
    entries = setting.removeprefix("^")
    listed = name in entries[1:].split(",") if entries.startswith("=") else name.startswith(tuple(entries.split(",")))
    return listed != setting.startswith("^")
