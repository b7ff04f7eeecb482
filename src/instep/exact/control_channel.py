"""The ranks' line to one another. Every exchange begins with a meeting of one fixed size, so any two of them match.

That is how a failure reaches ranks that expected something else, and how ranks that have parted ways find out.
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

from instep.exact import network, pickling
from instep.exact.errors import ExactError, SharedError, describe
from instep.exact.shared import Board, Segment
from instep.library import ranks

GROUP_NAME = "instep"
_PLACE, _HEAD = 192, 1024  # a row holds the place, then a failure's text up to _HEAD, then the payload
_FAREWELL_SECONDS = 10


class Link:
    def __init__(self, device: torch.device, timeout: timedelta | None) -> None:
        network.choose_interface()
        self._own_world = _join(device, timeout)
        self._world = dist.group.WORLD
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.host: Any = None  # gloo, so that no meeting waits for a GPU
        self.wire: Any = None  # carries tensors of the model's device
        if self.size > 1:
            self.host = self.wire = dist.new_group(backend="gloo", timeout=timeout, group_desc=GROUP_NAME)
            if device.type == "cuda":
                self.wire = dist.new_group(backend="nccl", timeout=timeout, group_desc=GROUP_NAME)
        self._width = _HEAD
        self._board: Board | None = None
        self._shared_pools = False
        self._farewell: threading.Thread | None = None

    def widen(self, payload: int, shared_memory: bool, shared_pools: bool) -> None:
        """Fix the size of all later meetings. If all ranks are on one host, they and the pools may share memory."""
        width = self._width = _HEAD + payload
        if shared_memory and self.size > 1:
            sizes = [Board.bytes_needed(self.size, width)] + [0] * (self.size - 1)
            if segment := Segment.open(sizes, self.rank, self.collect):
                self._board = Board(segment, self.rank, self.size, width, self._barrier)
                self._shared_pools = shared_pools

    def segment(self, sizes: list[int]) -> Segment | None:
        return Segment.open(sizes, self.rank, self.collect) if self._shared_pools else None

    def meet(self, place: str, payload: bytes = b"") -> list[bytes]:
        """Every rank's payload. Raises on all ranks unless all are at the same place and none has failed."""
        self._await_farewell()
        rows = self._gather(place, "", payload)
        if len({row[:_HEAD] for row in rows}) > 1:
            raise SharedError(_disagreement(rows, self.rank))
        return [row[_HEAD:] for row in rows]

    def barrier(self) -> None:
        """After a meeting, where pools are shared."""
        if self._board and self._shared_pools:
            self._board.gather(b"")

    def collect(self, value: Any) -> list[Any]:
        """After a meeting: every rank's value."""
        if self.size == 1:
            return [value]
        parcels = [b""] * self.size
        with _contact():
            dist.all_gather_object(parcels, pickling.pack(value), group=self.host)
        return [value if rank == self.rank else pickling.unpack(each) for rank, each in enumerate(parcels)]

    def share(self, value: Any) -> Any:
        """After a meeting: rank 0's value."""
        box = [value]
        if self.size > 1:
            with _contact():
                dist.broadcast_object_list(box, 0, group=self.host)
        return box[0]

    def abandon(self, failure: str) -> None:
        """Make the others' next meeting raise. It does not wait for them, so this rank's traceback shows at once."""
        if self.size > 1 and not (self._farewell and self._farewell.is_alive()) and not sys.is_finalizing():
            self._farewell = threading.Thread(target=self._send_failure, args=[failure], daemon=True)
            self._farewell.start()

    @contextmanager
    def telling(self) -> Iterator[None]:
        """An exception inside reaches the other ranks."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, SharedError):
                self.abandon(f"raised {describe(error)}")
            raise

    @property
    def told(self) -> bool:
        """Whether this rank has reported a failure since its last meeting."""
        return self._farewell is not None

    def linger(self) -> bool:
        """Give the others a while to hear of a failure, and say whether they still have not."""
        if self._farewell:
            self._farewell.join(_FAREWELL_SECONDS)
        return self._farewell is not None and self._farewell.is_alive()

    def close(self) -> None:
        waiting = self.linger()
        if ranks.joined() and dist.group.WORLD is self._world and not waiting:
            for group in dict.fromkeys([self.wire, self.host] if self.size > 1 else []):
                dist.destroy_process_group(group)
            if self._own_world and self.size == 1:
                dist.destroy_process_group()
        self.host = self.wire = self._world = self._board = self._farewell = None

    def _send_failure(self, failure: str) -> None:
        with suppress(ExactError):  # the others are gone, and this rank is raising already
            self._gather("", failure, b"")

    def _await_farewell(self) -> None:
        if self._farewell:
            self._farewell.join()
            self._farewell = None

    def _gather(self, place: str, failure: str, payload: bytes) -> list[bytes]:
        head = place.encode()[:_PLACE].ljust(_PLACE, b"\0") + failure.encode(errors="replace")[: _HEAD - _PLACE]
        own = head.ljust(_HEAD, b"\0") + payload
        if self.size == 1:
            return [own]
        if self._board:
            return self._board.gather(own)
        padded = torch.frombuffer(bytearray(own).ljust(self._width), dtype=torch.uint8)
        rows = padded.new_empty(self.size, self._width)
        with _contact():
            dist.all_gather(list(rows), padded, group=self.host)
        return [row[: len(own)].tobytes() for row in rows.numpy()]

    def _barrier(self) -> None:
        with _contact():
            dist.all_reduce(torch.zeros(1, device="cpu"), group=self.host)


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise SharedError(f"another rank has ended or stopped answering; see its output ({error})") from error


def _disagreement(rows: list[bytes], own: int) -> str:
    def text(part: bytes) -> str:
        return part.rstrip(b"\0").decode(errors="replace")

    for rank, row in enumerate(rows):
        if failure := text(row[_PLACE:_HEAD]):
            return f"rank {rank} {failure}"
    places = [text(row[:_PLACE]) for row in rows]
    other = next(rank for rank, place in enumerate(places) if place != places[own])
    return (
        f"the ranks have parted: rank {own} is at {places[own]}, and rank {other} at {places[other]}. Every rank must "
        "load the same state, see the same data, and make the same steps and calls of run.map and run.verify; decide "
        "branches by step.loss or instep.agree"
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
