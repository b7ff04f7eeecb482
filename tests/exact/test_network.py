import os
import socket
from types import SimpleNamespace

import psutil
import pytest

from instep.exact import network

ADDRESSES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "10.0.0.2", "ib0": "10.1.0.2"}


@pytest.mark.parametrize(
    ("resolved", "variables", "expected"),
    [
        ("127.0.1.1", {}, "eth0"),
        ("127.0.1.1", {"NCCL_SOCKET_IFNAME": "ib,bond"}, "ib0"),
        ("127.0.1.1", {"NCCL_SOCKET_IFNAME": "^=eth0,docker0"}, "ib0"),
        ("127.0.1.1", {"GLOO_SOCKET_IFNAME": "lo"}, "lo"),
        ("127.0.1.1", {"LOCAL_WORLD_SIZE": "4"}, None),
        ("127.0.1.1", {"MASTER_ADDR": "10.1.0.1"}, "ib0"),
        ("127.0.1.1", {"MASTER_ADDR": "10.1.0.1", "NCCL_SOCKET_IFNAME": "eth"}, "eth0"),
        ("127.0.1.1", {"LOCAL_WORLD_SIZE": None}, None),
        ("127.0.1.1", {"LOCAL_WORLD_SIZE": None, "SLURM_STEP_NUM_NODES": "2"}, "eth0"),
        ("127.0.1.1", {"LOCAL_WORLD_SIZE": None, "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "eth0"),
        ("10.0.0.2", {"NCCL_SOCKET_IFNAME": "ib"}, None),
    ],
)
def test_gloo_gets_nccls_interface_only_where_it_would_listen_on_loopback(resolved, variables, expected, monkeypatch):
    addresses = {
        name: [SimpleNamespace(family=socket.AF_INET, address=each, netmask="255.255.255.0")]
        for name, each in ADDRESSES.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(ADDRESSES, SimpleNamespace(isup=True)))
    monkeypatch.setattr(socket, "gethostbyname", lambda name: name if name.startswith("10.") else resolved)
    variables = {"LOCAL_WORLD_SIZE": "2"} | variables
    monkeypatch.setattr(os, "environ", {name: value for name, value in variables.items() if value})
    network.choose_interface(4)
    assert os.environ.get("GLOO_SOCKET_IFNAME") == expected
