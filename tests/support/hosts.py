"""Two hosts on one machine. Each has its own network, name, shared memory and temporary folder."""

import subprocess
import sys

from support.launching import Launch

ADDRESSES = "10.77.0.1", "10.77.0.2"
_BOOT = """
mount -t tmpfs tmpfs /dev/shm && mount -t tmpfs tmpfs "$1/tmp" && mount --bind "$1/../hosts" /etc/hosts &&
hostname "$0" && echo up && read _
"""


def can_make_hosts():
    return subprocess.run(["sh", "-c", "unshare -nmu true"], capture_output=True).returncode == 0


class Host:
    def __init__(self, root, number):
        self.name, self.number, self.folder = f"node{number}", number, root / f"node{number}"
        (self.folder / "tmp").mkdir(parents=True)
        self._holder = subprocess.Popen(
            ["unshare", "-nmu", "sh", "-c", _BOOT, self.name, self.folder], stdin=-1, stdout=-1
        )
        assert self._holder.stdout.readline() == b"up\n"
        self._enter = ["nsenter", "-t", str(self._holder.pid), "-n", "-m", "-u", "env", "-C", self.folder]
        self._launches = []

    def shell(self, command):
        return subprocess.run([*self._enter, "sh", "-ec", command], check=True, stdout=-1, text=True, timeout=60).stdout

    def network(self, code):
        code = f"from pyroute2 import IPRoute\nip = IPRoute()\nat = lambda name: ip.link_lookup(ifname=name)[0]\n{code}"
        subprocess.run([*self._enter, sys.executable, "-c", code], check=True, timeout=60)

    def set_link(self, state):
        self.network(f"ip.link('set', index=at('wire'), state={state!r})")

    def launch(self, *words, **variables):
        variables |= {"TMPDIR": str(self.folder / "tmp"), "GLOO_SOCKET_IFNAME": "wire"}
        self._launches.append(Launch(self.folder, *self._enter, *words, **variables))
        return self._launches[-1]

    def close(self):
        for launch in self._launches:
            launch.kill()
        self._holder.communicate(b"\n")


def pair(root):
    # The store looks up the name of each client, by its address in IPv6's form, and no name server would answer.
    names = "".join(f"{form}{each} node{number}\n" for form in ("", "::ffff:") for number, each in enumerate(ADDRESSES))
    (root / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    hosts = [Host(root, number) for number in (0, 1)]
    peer = {"ifname": "wire", "net_ns_pid": hosts[1]._holder.pid}
    for host, first in zip(hosts, [f"ip.link('add', ifname='wire', kind='veth', peer={peer})", ""], strict=True):
        host.network(
            f"{first}\nip.addr('add', index=at('wire'), address={ADDRESSES[host.number]!r}, prefixlen=24)\n"
            "for name in 'lo', 'wire': ip.link('set', index=at(name), state='up')"
        )
    return hosts
