"""The ranks' channel for control messages.

Every exchange begins with `synchronize`, an all-gather of one fixed size, so any two of them match. That is how a
failure reaches ranks that expected something else, and how ranks that have diverged find out.
"""

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from instep.exact import network, pickling, stages
from instep.exact.errors import ExactError, SharedError, describe
from instep.exact.shared_memory import Segment, SharedAllGather
from instep.library import ranks
from instep.torch_compat import training as internals

GROUP_NAME = "instep"
_PLACE, _HEADER = 192, 1024  # a row holds the place, then a failure's text up to _HEADER, then the payload
_REPORT_SECONDS = 10  # for the others to hear of a failure, before this rank exits anyway


class ControlChannel:
    def __init__(self, device: torch.device, timeout: timedelta | None) -> None:
        network.choose_interface(ranks.world_size())
        self._own_world = _join(device, timeout)
        self._world = dist.group.WORLD
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.host_group: Any = None  # gloo, so that no synchronization waits for a GPU
        self.device_group: Any = None  # carries tensors of the model's device
        self.hosts = (0,) * self.size  # until `find_hosts`
        self.layout = stages.groups(self.hosts)
        self._backend, self._timeout = "nccl" if device.type == "cuda" else "gloo", timeout
        self._made: list[Any] = []
        self._groups: dict[stages.Members, Any] = {}
        if self.size > 1:
            self.host_group = self._new_group("gloo")
            self.device_group = self._new_group("nccl") if device.type == "cuda" else self.host_group
        self._width = _HEADER
        self._all_gather: SharedAllGather | None = None
        self._shared_pools = False
        self._failure_sender: threading.Thread | None = None

    def set_payload_size(self, payload: int, shared_memory: bool, shared_pools: bool) -> None:
        """For all later calls of `synchronize`. On one host, those and the pools may use shared memory."""
        width = self._width = _HEADER + payload
        if shared_memory and self.size > 1 and not any(self.hosts):
            sizes = [SharedAllGather.bytes_needed(self.size, width)] + [0] * (self.size - 1)
            if segment := Segment.open(sizes, self.rank, self.collect):
                self._all_gather = SharedAllGather(segment, self.rank, self.size, width, self._barrier)
                self._shared_pools = shared_pools

    def find_hosts(self) -> None:
        """After `synchronize`. Every rank makes every group, in one order, as torch requires."""
        numbers: dict[str, int] = {}
        self.hosts = tuple(numbers.setdefault(name, len(numbers)) for name in self.collect(network.host_name()))
        self.layout = stages.groups(self.hosts)
        if not self.layout.between:
            self._groups[self.layout.within[0]] = self.device_group
            return
        for members in self.layout.within + self.layout.between:
            if len(members) > 1:
                self._groups[members] = self._new_group(self._backend, members)

    def group_of(self, members: stages.Members) -> Any:
        """For tensors of the model's device."""
        return self._groups[members]

    def owns(self, group: object) -> bool:
        return group in self._made

    def _new_group(self, backend: str, members: stages.Members | None = None) -> Any:
        group = dist.new_group(members and list(members), self._timeout, backend, group_desc=GROUP_NAME)
        if members is None or self.rank in members:
            self._made.append(group)
        return group

    def segment(self, sizes: list[int]) -> Segment | None:
        return Segment.open(sizes, self.rank, self.collect) if self._shared_pools else None

    def synchronize(self, place: str, payload: bytes = b"") -> list[bytes]:
        """Every rank's payload. Raises on all ranks unless all are at the same place and none has failed."""
        if self.size == 1:
            return [payload]
        self._wait_for_sender()
        rows = self._gather(place, "", payload)
        if len({row[:_HEADER] for row in rows}) > 1:
            raise SharedError(_disagreement(rows, self.rank))
        return [row[_HEADER:] for row in rows]

    def barrier(self) -> None:
        """After `synchronize`, where pools are shared."""
        if self._all_gather and self._shared_pools:
            self._all_gather.gather(b"")

    def collect(self, value: Any) -> list[Any]:
        """After `synchronize`: every rank's value."""
        if self.size == 1:
            return [value]
        pickled = [b""] * self.size
        with _peer_errors():
            dist.all_gather_object(pickled, pickling.pack(value), group=self.host_group)
        return [value if rank == self.rank else pickling.unpack(each) for rank, each in enumerate(pickled)]

    def share(self, value: Any) -> Any:
        """After `synchronize`: rank 0's value."""
        box = [value]
        if self.size > 1:
            with _peer_errors():
                dist.broadcast_object_list(box, 0, group=self.host_group)
        return box[0]

    def report_failure(self, failure: str) -> None:
        """Make the others' next `synchronize` raise. It does not wait, so this rank's traceback shows at once."""
        if self.size > 1 and not (self._failure_sender and self._failure_sender.is_alive()) and not sys.is_finalizing():
            self._failure_sender = threading.Thread(target=self._send_failure, args=[failure], daemon=True)
            self._failure_sender.start()

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """An exception inside reaches the other ranks."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, SharedError):
                self.report_failure(f"raised {describe(error)}")
            raise

    @property
    def has_reported(self) -> bool:
        """Whether this rank has reported a failure since its last synchronization."""
        return self._failure_sender is not None

    def wait_for_report(self) -> bool:
        """Give the others a while to hear of a failure, and say whether they still have not."""
        if self._failure_sender:
            self._failure_sender.join(_REPORT_SECONDS)
        return self._failure_sender is not None and self._failure_sender.is_alive()

    def close(self) -> None:
        waiting = self.wait_for_report()
        if ranks.joined() and dist.group.WORLD is self._world and not waiting:
            for group in reversed(self._made):
                dist.destroy_process_group(group)
            if self._own_world and self.size == 1:
                dist.destroy_process_group()
        self.host_group = self.device_group = self._world = self._all_gather = self._failure_sender = None
        self._made, self._groups = [], {}

    def _send_failure(self, failure: str) -> None:
        with suppress(ExactError):  # the others are gone, and this rank is raising already
            self._gather("", failure, b"")

    def _wait_for_sender(self) -> None:
        if self._failure_sender:
            self._failure_sender.join()
            self._failure_sender = None

    def _gather(self, place: str, failure: str, payload: bytes) -> list[bytes]:
        head = place.encode()[:_PLACE].ljust(_PLACE, b"\0") + failure.encode(errors="replace")[: _HEADER - _PLACE]
        own = head.ljust(_HEADER, b"\0") + payload
        if self._all_gather:
            return self._all_gather.gather(own)
        padded = torch.frombuffer(bytearray(own).ljust(self._width), dtype=torch.uint8)
        rows = padded.new_empty(self.size, self._width)
        with _peer_errors():
            internals.all_gather(rows.view(-1), padded, self.host_group)
        return [row[: len(own)].tobytes() for row in rows.numpy()]

    def _barrier(self) -> None:
        with _peer_errors():
            dist.all_reduce(torch.zeros(1, device="cpu"), group=self.host_group)


@contextmanager
def _peer_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise SharedError(f"another rank has ended or stopped answering; see its output ({error})") from error


def _disagreement(rows: list[bytes], own: int) -> str:
    def text(part: bytes) -> str:
        return part.rstrip(b"\0").decode(errors="replace")

    for rank, row in enumerate(rows):
        if failure := text(row[_PLACE:_HEADER]):
            return f"rank {rank} {failure}"
    places = [text(row[:_PLACE]) for row in rows]
    other = next(rank for rank, place in enumerate(places) if place != places[own])
    return (
        f"the ranks have diverged: rank {own} is at {places[own]}, and rank {other} at {places[other]}. Every rank "
        "must load the same state, see the same data, and make the same steps and calls of run.map and run.verify; "
        "decide branches by step.loss or instep.agree"
    )


def _join(device: torch.device, timeout: timedelta | None) -> bool:
    """Whether this had to start the default group."""
    if ranks.joined():
        return False
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if ranks.world_size() > 1:
        dist.init_process_group(backend, timeout=timeout)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(_leave, os.getpid())
    return True


def _leave(process: int) -> None:
    # After an uncaught exception the others may be anywhere, and NCCL's teardown would wait for them.
    if os.getpid() == process and ranks.joined() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
