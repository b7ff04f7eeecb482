"""Nothing leaves a launch unless the user allows it. Every server here is the test's own, on loopback."""

import http.server
import os
import socket
import subprocess
import sys
import threading
import types
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import wrapt
from support.sandboxing import driving, inside, launch

from instep.check import sandbox
from instep.check.sandbox import Sandbox, linux

READ_ONLY = [pytest.param(each, marks=pytest.mark.slow) for each in ("read-only", "read-only-without-gate")]
each_method = pytest.mark.parametrize("method", ["overlay", "landlock", "overlay-with-gate", *READ_ONLY])


def _reaches(address, family=socket.AF_INET):
    with socket.socket(family) as client, suppress(ConnectionRefusedError):
        return client.connect_ex(address) == 0
    return False


@contextmanager
def _website():
    """Its address, and the requests that it has had."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nweights")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ["no_proxy"] = "*"
        yield f"http://127.0.0.1:{server.server_port}/", requests


def _cut_off():
    """Leave this process a network of its own, so that a test of other hosts can reach none if it fails."""
    try:
        linux.call("unshare", linux.NEW_NETWORK)
    except PermissionError:
        return False
    linux.raise_loopback()
    return True


@each_method
@pytest.mark.parametrize("unprivileged", [False, True])
def test_a_service_on_this_machine_is_out_of_reach(method, unprivileged, tmp_path):
    def test():
        stream, file = socket.create_server(("127.0.0.1", 0)), socket.create_server("s", family=socket.AF_UNIX)
        with stream, file, socket.socket(type=socket.SOCK_DGRAM) as datagrams:
            datagrams.bind(("127.0.0.1", 0))
            address = stream.getsockname()
            code = f"import socket as s; s.socket(type=s.SOCK_DGRAM).sendto(b'x', {datagrams.getsockname()})"

            def call():
                subprocess.run([sys.executable, "-IS", "-c", code], capture_output=True)
                return _reaches(address), _reaches("s", socket.AF_UNIX)

            assert launch(call, methods=[method]) == (False, False)
            with pytest.raises(BlockingIOError):
                datagrams.recv(1, socket.MSG_DONTWAIT)
            assert launch(call, methods=[method], network=True)[0] and datagrams.recv(1) == b"x"

    driving(test, tmp_path, unprivileged)


@each_method
def test_a_script_that_wants_a_host_is_told_of_the_flag(method, tmp_path):
    def fetch():
        with pytest.raises(OSError) as raised:
            socket.create_connection(("data.invalid", 80))
        return str(raised.value)

    def test():
        if not _cut_off():
            return "this user can make no network namespace"
        with Sandbox(methods=[method]) as box:
            advice = box.advice(inside(box, fetch))
            assert "data.invalid" in advice and "--allow-network" in advice
            assert box.advice("ZeroDivisionError: division by zero") is None

    driving(test, tmp_path)


@each_method
def test_ranks_meet_whatever_address_and_interface_the_script_names(method, tmp_path):
    def add():
        os.environ["GLOO_SOCKET_IFNAME"], rank = "ib9", int(os.environ["RANK"])
        dist.init_process_group("gloo", init_method="tcp://127.9.9.9:29400", rank=rank, world_size=2)
        dist.all_reduce(total := torch.ones(1))
        dist.barrier()
        return total.item()

    def test():
        with Sandbox(methods=[method]) as box:
            assert inside(box, add, ranks=2) == [2, 2]

    driving(test, tmp_path, unprivileged=True)


@pytest.mark.parametrize("method", ["overlay", "overlay-in-memory", "landlock"])
def test_a_download_is_made_once_and_stays_out_of_the_users_folder(method, tmp_path):
    def download_and_train(url):
        if not os.path.exists("data/weights"):
            os.mkdir("data")
            urllib.request.urlretrieve(url, "data/weights")
        was_there = os.path.exists("checkpoint")
        Path("checkpoint").touch()
        return Path("data/weights").read_text(), was_there

    def test():
        with _website() as (url, requests):
            for network in True, True, False:
                with Sandbox(methods=[method], network=network) as box:
                    assert inside(box, download_and_train, url) == ("weights", False)
                    box.keep_downloads()
        assert len(requests) == 1 and os.listdir() == ["cache"]

    driving(test, tmp_path)


def test_a_host_with_no_network_namespaces_and_no_landlock(tmp_path):
    def test():
        user, group = os.geteuid(), os.getegid()
        linux.call("unshare", linux.NEW_USERS)  # the limit below holds only in it
        for name, text in ("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1"):
            Path("/proc/self", name).write_text(text)
        Path("/proc/sys/user/max_net_namespaces").write_text("0")
        methods = [each for each in sandbox.box._methods() if each != "landlock"]
        with socket.create_server(("127.0.0.1", 0)) as service:
            assert launch(lambda: (_reaches(service.getsockname()), os.system("echo > f")), methods=methods) == (
                False,
                0,
            )
        assert not os.path.exists("f")

    driving(test, tmp_path)


def test_trackers_stay_off_and_nothing_is_pushed(tmp_path):
    def track():
        wandb = types.ModuleType("wandb")
        wandb.init = lambda **settings: settings
        wrapt.notify_module_loaded(wandb)
        import huggingface_hub

        with pytest.raises(PermissionError, match="never writes"):
            huggingface_hub.HfApi(endpoint="http://127.0.0.1:1").create_repo("model")
        return os.environ["WANDB_MODE"], wandb.init(mode="online", project="p")

    def test():
        assert launch(track) == ("disabled", {"mode": "disabled", "project": "p"})

    driving(test, tmp_path)
