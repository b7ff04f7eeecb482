"""Which host this is, and the interface on which gloo reaches the others in a job that was set up for NCCL alone."""

import os
import socket
from contextlib import suppress
from ipaddress import ip_address, ip_network
from pathlib import Path

import psutil

_VARIABLE = "GLOO_SOCKET_IFNAME"
_RANKS_ON_HOST = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"  # torchrun, Open MPI, MPICH


def host_name() -> str:
    """By NCCL's rule. Containers on two machines may have one name."""
    boot = ""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return os.environ.get("NCCL_HOSTID") or f"{socket.gethostname()} {boot}"


def choose_interface(world_size: int) -> None:
    """Gloo listens on what the host's name resolves to. Where that is loopback, it gets NCCL's interface instead."""
    if _VARIABLE in os.environ or _is_one_host(world_size) or not _address(socket.gethostname()).startswith("127."):
        return
    states, store = psutil.net_if_stats(), ip_address(_address(os.environ.get("MASTER_ADDR") or "localhost"))
    networks = [
        (name, ip_network(f"{each.address}/{each.netmask or 32}", strict=False))
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and not each.address.startswith("127.")
        if name in states and states[name].isup and _suits_nccl(name)
    ]
    if networks:
        os.environ[_VARIABLE] = next((name for name, network in networks if store in network), networks[0][0])


def _is_one_host(world_size: int) -> bool:
    if known := [os.environ[name] for name in _RANKS_ON_HOST if name in os.environ]:
        return known[0] == str(world_size)
    return world_size == 1 or os.environ.get("SLURM_STEP_NUM_NODES", "1") == "1"


def _address(name: str) -> str:
    with suppress(OSError):
        return socket.gethostbyname(name)
    return "127.0.0.1"  # gloo falls back to it too


def _suits_nccl(name: str) -> bool:
    """The variable lists prefixes, or whole names after `=`, and excludes them after `^`."""
    setting = os.environ.get("NCCL_SOCKET_IFNAME") or "^docker,virbr"
    entries = setting.removeprefix("^")
    listed = name in entries[1:].split(",") if entries.startswith("=") else name.startswith(tuple(entries.split(",")))
    return listed != setting.startswith("^")
