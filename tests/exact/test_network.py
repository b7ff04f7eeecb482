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
        ("10.0.0.2", {"NCCL_SOCKET_IFNAME": "ib"}, None),
    ],
)
def test_gloo_gets_nccls_interface_only_where_it_would_listen_on_loopback(resolved, variables, expected, monkeypatch):
    addresses = {name: [SimpleNamespace(family=socket.AF_INET, address=each)] for name, each in ADDRESSES.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(ADDRESSES, SimpleNamespace(isup=True)))
    monkeypatch.setattr(socket, "gethostbyname", lambda name: resolved)
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"} | variables)
    network.choose_interface()
    assert os.environ.get("GLOO_SOCKET_IFNAME") == expected
