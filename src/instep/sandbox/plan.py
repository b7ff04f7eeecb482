"""What the driver, the keeper and the ranks of one launch agree on."""

import json
import os
from typing import Literal

import msgspec

VARIABLE = "INSTEP_SANDBOX"

# "overlay" keeps its layer on disk, and "overlay-in-memory" is for a temporary folder that cannot hold one.
Method = Literal["overlay", "overlay-in-memory", "landlock", "seatbelt", "none"]


class Plan(msgspec.Struct):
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
        # Not msgspec's JSON, which refuses the names of files that are not UTF-8.
        return json.dumps(msgspec.structs.asdict(self))


def decode(text: str) -> Plan:
    return Plan(**json.loads(text))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
