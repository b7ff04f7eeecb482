"""What the driver, the namespace holder and the ranks of one launch agree on."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Literal

VARIABLE = "INSTEP_SANDBOX"
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # A site's InfiniBand or network plug-in cannot work on the loopback interface.
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
}
SHARED_MEMORY = "/dev/shm"
LARGEST_COPY = 64 * 2**20  # bytes of one file that are copied into a layer without need

# "overlay" keeps its layer on disk, and "overlay-in-memory" is for a temporary folder that cannot hold one.
# "overlay-with-gate" is for a machine that allows no network namespace.
# "read-only" is "landlock" with mounts in Landlock's place, and "read-only-without-gate" is for a kernel that cannot
# hand a file to a waiting system call.
Method = Literal[
    "overlay", "overlay-in-memory", "landlock", "overlay-with-gate", "read-only", "read-only-without-gate", "none"
]


@dataclasses.dataclass
class SandboxPlan:
    scratch: str
    shared: list[str]  # folders that stay really writable
    likely: list[str]  # folders in which the script is likely to write
    network: bool
    downloads: str  # the cache that outlasts the launch
    started: float
    port: int  # for the ranks' rendezvous
    copies_mapped_files: bool = False  # however large they are
    for_command: bool = False  # its signals are filtered, and its network can be closed later
    memory: str = ""  # the part of the layer that covers shared memory, if that is kept apart
    method: Method = "none"
    holder: int = 0  # the process whose namespaces the ranks join

    @property
    def is_overlay(self) -> bool:
        return self.method.startswith("overlay")

    @property
    def has_own_network(self) -> bool:
        return self.has_own_mounts and not (self.network or self.needs_gate)

    @property
    def has_own_mounts(self) -> bool:
        return self.is_overlay or self.method.startswith("read-only")

    @property
    def filters_files(self) -> bool:
        """Whether the gate moves the writes of native code and of other programs to the layer."""
        return self.method in ("landlock", "read-only")

    @property
    def needs_gate(self) -> bool:
        """To keep the launch from files or from the network."""
        return self.filters_files or (self.method == "overlay-with-gate" and not self.network)

    @property
    def has_gate(self) -> bool:
        return self.needs_gate or (self.for_command and self.method != "none")

    @property
    def layer(self) -> str:
        return os.path.join(self.scratch, "layer")

    @property
    def upper(self) -> str:
        """What the launch wrote, each file under its absolute path."""
        return os.path.join(self.layer, "upper")

    @property
    def root(self) -> str:
        return os.path.join(self.layer, "root")

    @property
    def notes(self) -> str:
        return os.path.join(self.scratch, "notes")

    @property
    def temporary(self) -> str:
        return os.path.join(self.scratch, "t")  # short, since the paths of sockets in it are limited

    @contextlib.contextmanager
    def gate(self) -> Iterator[str]:
        """The path of the gate's socket, short enough for one however long that of the scratch folder is."""
        folder = os.open(self.scratch, os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/gate"
        finally:
            os.close(folder)

    @property
    def faults(self) -> str:
        """Where a process tells of a write to a mapping that may only be read."""
        return os.path.join(self.notes, "faults.txt")

    @property
    def view(self) -> str:
        """What to put before a path in the layer, to reach it from outside the launch."""
        return f"/proc/{self.holder}/root" if self.is_overlay else ""

    @property
    def writable(self) -> list[str]:
        """All that Landlock or read-only mounts let the launch change."""
        return [*filter(None, [self.memory]), self.layer, self.notes, self.temporary, *self.shared]

    def upper_for(self, path: str) -> str:
        """Shared memory must stay in memory: CUDA cannot pin the pages of a file on disk."""
        return f"{self.memory}/upper" if self.memory and is_within(path, SHARED_MEMORY) else self.upper

    def in_layer(self, path: str) -> str:
        return self.upper_for(path) + path

    def encode(self) -> str:
        return json.dumps(dataclasses.asdict(self))


def decode(text: str) -> SandboxPlan:
    return SandboxPlan(**json.loads(text))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
