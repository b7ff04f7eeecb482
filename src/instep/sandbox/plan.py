"""What the driver, the keeper and the ranks of one launch agree on."""

import dataclasses
import json
import os
import sys
from typing import Literal

VARIABLE = "INSTEP_SANDBOX"
LOOPBACK = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo0" if sys.platform == "darwin" else "lo")
LARGEST_COPY = 64 * 2**20  # bytes of one file that are copied into a layer without need

# "overlay" keeps its layer on disk, and "overlay-in-memory" is for a temporary folder that cannot hold one.
Method = Literal["overlay", "overlay-in-memory", "landlock", "seatbelt", "none"]


@dataclasses.dataclass
class Plan:
    scratch: str
    shared: list[str]  # folders that stay really writable
    likely: list[str]  # folders in which the script is likely to write
    network: bool
    downloads: str  # the cache that outlasts the launch
    started: float
    port: int  # for the ranks' rendezvous
    method: Method = "none"
    holder: int = 0  # the process whose namespaces the ranks join

    @property
    def is_overlay(self) -> bool:
        return self.method.startswith("overlay")

    @property
    def has_own_network(self) -> bool:
        return self.is_overlay and not self.network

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

    @property
    def gate(self) -> str:
        return os.path.join(self.scratch, "gate")

    def encode(self) -> str:
        return json.dumps(dataclasses.asdict(self))


def decode(text: str) -> Plan:
    return Plan(**json.loads(text))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
