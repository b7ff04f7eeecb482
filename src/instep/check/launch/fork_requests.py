"""Asking a warm parent for a process. The process lives as long as the line to it is open."""

import os
import socket
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Literal

import msgspec

MOST_DESCRIPTORS = 250


class ForkRequest(msgspec.Struct, kw_only=True):
    form: Literal["script", "module", "command"]  # as in `python path`, `python -m name` and `python -c text`
    argv: list[bytes]  # bytes, as paths and variables need not be text
    environment: dict[bytes, bytes]
    folder: bytes
    lineage: str
    descriptors: list[int] = []  # the number that each one sent is to have
    parents: list[int] = []  # which of those lead to warm parents


def request(
    form: Literal["script", "module", "command"],
    argv: Sequence[str | bytes],
    variables: Mapping[str, str],
    lineage: str,
    folder: str | None = None,
) -> ForkRequest:
    environment = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
    words = [os.fsencode(word) for word in argv]
    where = os.fsencode(folder or os.getcwd())
    return ForkRequest(form=form, argv=words, environment=environment, folder=where, lineage=lineage)


class Fork:
    def __init__(self, parent: int, wanted: ForkRequest, descriptors: Mapping[int, int]) -> None:
        """`descriptors` maps a number in the new process to the descriptor of this one that it is to be."""
        near, far = socket.socketpair()
        with far, socket.socket(fileno=os.dup(parent)) as control:
            socket.send_fds(control, [b"."], [far.fileno(), *descriptors.values()])
        self.line = Connection(near.detach())
        self.status: int | None = None
        wanted.descriptors = list(descriptors)
        self.line.send_bytes(msgspec.msgpack.encode(wanted))
        self.pid = int(self.line.recv_bytes())

    def poll(self, seconds: float | None = 0) -> int | None:
        """The exit status, negative for a signal, or None while it runs."""
        if self.status is None and self.line.poll(seconds):
            self.status = int(self.line.recv_bytes())
        return self.status
