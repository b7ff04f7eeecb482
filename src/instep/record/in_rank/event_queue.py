"""One process's events, on their way to its journal. A device's digests are written once they have arrived."""

import multiprocessing
import os
import secrets
import struct
import threading
import time
from collections import deque
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from instep.instrument.journal import Journal
from instep.record import events, fingerprints
from instep.record.in_rank.reading import OnDevice
from instep.torch_compat import observing
from instep.torch_compat.digest import Batch

CHUNK = 4096  # events that are written at once, which bounds what a process holds
_MOST_LAYOUTS = 1 << 16  # a job with ragged batches has no end of shapes
_MOST_UNWRITTEN = 256  # chunks, from a process that has shown no sign of training

Parts = list[Any] | int  # a list is yet to be hashed, and may hold digests that are on a device
_Copies = list[tuple[list[OnDevice], Batch]]  # one for each stream


class EventQueue:
    def __init__(self, folder: Path, plan: events.RecordPlan) -> None:
        self.step = 0
        self.rows: list[tuple[int, int, Parts, Parts, Parts, Parts]] = []
        self.links: list[int] = []
        self.flushed = 0  # of this step's events
        self._folder, self._plan, self._began = folder, plan, time.time()
        self._lock = threading.RLock()
        self.sites: list[events.Site] = []
        self._layouts: dict[tuple[Any, ...], int] = {}
        self._layout_texts = [""]
        self._sites_sent = self._layouts_sent = self._chunks = 0
        self._entries: deque[tuple[events.RecordEntry, list[Any], _Copies]] = deque()
        self._abandoned: list[object] = []
        self._journal = Journal(events.Gap)
        self._journal.start(self._path, self._header)
        self._member: tuple[int, int] | None = None
        self.trains = False

    @property
    def world(self) -> int:
        return self._member[1] if self._member else 1

    def site(self, site: events.Site) -> int:
        with self._lock:
            self.sites.append(site)
            return len(self.sites) - 1

    def layout(self, tensor: torch.Tensor | None) -> int:
        if tensor is None:
            return 0
        key = tensor.dtype, tensor.shape, "cpu" if tensor.is_cpu else tensor.device
        if (number := self._layouts.get(key, 0)) or len(self._layouts) >= _MOST_LAYOUTS:
            return number
        with self._lock:
            dtype, device = str(tensor.dtype).removeprefix("torch."), torch.device(key[2]).type
            self._layout_texts.append(fingerprints.layout_text(dtype, key[1], device))
            return self._layouts.setdefault(key, len(self._layout_texts) - 1)

    def sign_of_training(self) -> None:
        """Launchers and loader workers import torch too. Only a process that calls this gets a file."""
        self.trains = True
        if self._member is None and dist.is_available() and dist.is_initialized():
            self._member = dist.get_rank(), dist.get_world_size()

    def note(self, entry: events.RecordEntry) -> None:
        self._entries.append((entry, [], []))

    def flush(self, ends_step: bool = False) -> None:
        with self._lock:
            if not self.trains and len(self._entries) >= _MOST_UNWRITTEN:
                self.rows.clear()
                self.links.clear()
                return
            rows, links = self.rows[:], self.links[:]
            del self.rows[: len(rows)], self.links[: len(links)]  # backward's threads may be adding more
            self.flushed = 0 if ends_step else self.flushed + len(rows)
            sites, layouts = self.sites[self._sites_sent :], self._layout_texts[self._layouts_sent :]
            self._sites_sent, self._layouts_sent = len(self.sites), len(self._layout_texts)
            chunk = events.Events(self._chunks, self.step, ends_step, sites, layouts, b"", b"", _packed(links))
            self._chunks += 1
            self._entries.append((chunk, rows, _copy_to_host(rows)))
            self._drain(wait=False)

    def close(self, error: str = "") -> None:
        with self._lock:
            if self.rows:
                self.flush()
            self.note(events.End(self._chunks, error))
            self._drain(wait=True)

    def give_up(self, reason: str) -> None:
        """What waits for a device is dropped, since the device may be what failed."""
        with self._lock:
            self._abandoned += self._entries  # freeing pinned memory records an event, which a graph might capture
            self._entries.clear()
            self.note(events.Gap(reason))
            self._drain(wait=False)

    def _drain(self, wait: bool) -> None:
        while self.trains and self._entries:
            entry, rows, copies = self._entries[0]
            if copies and not wait and not all(batch.ready() for _, batch in copies):
                return
            if isinstance(entry, events.Events):
                arrived = {
                    each: value for sent, batch in copies for each, value in zip(sent, batch.values(), strict=True)
                }
                entry.ids, entry.values = _pack(rows, arrived)
            self._journal.write(entry)
            self._entries.popleft()

    def _path(self) -> Path:
        rank, _ = self._member or _place_in_environment()
        name = "process" if rank is None else f"rank-{rank}"
        return self._folder / f"{name}-{secrets.token_hex(4)}{events.SUFFIX}"

    def _header(self) -> events.Start:
        rank, world = self._member or _place_in_environment()
        restart, process = os.environ.get("TORCHELASTIC_RESTART_COUNT", ""), multiprocessing.current_process().name
        return events.Start(events.FORMAT, self._plan, rank, world, process, self._began, int(restart or 0))


def _place_in_environment() -> tuple[int | None, int]:
    rank, world = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    inherited = multiprocessing.parent_process() is not None
    return (int(rank), int(world)) if rank.isdecimal() and world.isdecimal() and not inherited else (None, 1)


def _copy_to_host(rows: list[Any]) -> _Copies:
    """Each stream copies its own digests, so that none of the job's streams is made to wait for another."""
    if not OnDevice.exists:
        return []
    by_stream: dict[torch.Stream, list[OnDevice]] = {}
    for part in (part for row in rows for parts in row if type(parts) is list for part in parts):
        if type(part) is OnDevice:
            by_stream.setdefault(part.stream, []).append(part)
    copies = []
    for stream, digests in by_stream.items():
        with stream, observing.no_dispatch_hooks():
            copies.append((digests, Batch([each.scalar for each in digests])))
    return copies


def _pack(rows: list[Any], arrived: dict[OnDevice, int]) -> tuple[bytes, bytes]:
    encode, of_parts = msgspec.msgpack.Encoder(enc_hook=arrived.__getitem__).encode, fingerprints.of_parts
    values = [of_parts(each, encode) if type(each) is list else each for each in chain.from_iterable(rows)]
    ids = [0] * (2 * len(rows))
    ids[events.SITE :: 2], ids[events.LAYOUT :: 2] = values[::6], values[1::6]
    del values[::6], values[::5]  # which leaves the last four of each row
    return _packed(ids), _packed(values, "Q")


def _packed(numbers: list[int], code: str = "I") -> bytes:
    return struct.pack(f"<{len(numbers)}{code}", *numbers)
