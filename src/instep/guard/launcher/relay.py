"""Carries messages between the watchers of one job, through the store that the job already has.

Watchers only ever connect to it, and each does so from a thread of its own, since a call may block for as long as the
network is cut. Every watcher pushes to one queue, and polls one counter for the judge's numbered broadcasts.
"""

import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import msgspec

from instep.guard.messages import FORMAT, Downward, FindingMessage, Upward

LOST_SECONDS = 10.0
TICK_SECONDS = 0.1  # between two looks of a watcher at its ranks, while all is well
_HURRY_SECONDS = 1.0  # for which a relay keeps its shortest interval once its watcher expects something
_HEARTBEAT_SECONDS = 1.0
_MOST_BYTES = 4 << 20  # in a value; TCPStore takes 8 MB
_BACKLOG = 2048  # ticks of messages kept for a judge that cannot be reached
_KEPT_BROADCASTS = 256


class HostMessage(msgspec.Struct):
    format: int
    host: str
    ranks: list[int]
    messages: list[Upward]
    last: bool = False
    warned: bool = False  # this watcher has heard that the job must end
    pieces: list[str] = []  # for a message that is too large for one value, the keys under which it lies instead


def interval(world: int) -> float:
    """The store serves the job too, so the watchers together make about as many calls whatever their number."""
    return min(max(world / 8192, 0.03), 0.5)


def connect(address: tuple[str, int]) -> Any:
    from torch.distributed import TCPStore

    return TCPStore(*address, is_master=False, timeout=timedelta(seconds=LOST_SECONDS), wait_for_workers=False)


class Uplink:
    """A watcher's end."""

    def __init__(self, store: Any, job: str, host: str) -> None:
        self._store, self._prefix, self._host = store, f"instep/{job}", host
        self._heard = 0
        self._sent_at, self._warned = 0.0, False

    def send(self, ranks: list[int], messages: list[Upward], last: bool = False) -> None:
        if not (messages or last or time.monotonic() - self._sent_at > _HEARTBEAT_SECONDS):
            return
        body = msgspec.msgpack.encode(HostMessage(FORMAT, self._host, ranks, messages, last, self._warned))
        if len(body) > _MOST_BYTES:
            stem = f"{self._prefix}/large/{os.urandom(8).hex()}"
            pieces = {f"{stem}/{at}": body[at : at + _MOST_BYTES] for at in range(0, len(body), _MOST_BYTES)}
            for key, piece in pieces.items():
                self._store.set(key, piece)
            body = msgspec.msgpack.encode(HostMessage(FORMAT, self._host, ranks, [], pieces=[*pieces]))
        self._store.queue_push(f"{self._prefix}/up", body)
        self._sent_at = time.monotonic()

    def receive(self) -> Iterator[Downward]:
        latest = self._store.add(f"{self._prefix}/broadcasts", 0)
        for number in range(max(self._heard, latest - _KEPT_BROADCASTS // 2), latest):
            message = msgspec.msgpack.decode(self._store.get(f"{self._prefix}/down/{number}"), type=Downward)
            if isinstance(message, FindingMessage) and message.ends_job:
                self._sent_at, self._warned = 0.0, True
            yield message
        self._heard = latest

    def judge_beat(self) -> int:
        return self._store.add(f"{self._prefix}/beat", 0)


class Hub:
    """The judge's end."""

    def __init__(self, store: Any, job: str) -> None:
        self._store, self._prefix = store, f"instep/{job}"
        self._sent, self._beat_at = 0, 0.0

    def send(self, messages: list[Downward]) -> None:
        for message in messages:
            self._store.set(f"{self._prefix}/down/{self._sent}", msgspec.msgpack.encode(message))
            self._sent = self._store.add(f"{self._prefix}/broadcasts", 1)
            if self._sent > _KEPT_BROADCASTS:
                self._store.delete_key(f"{self._prefix}/down/{self._sent - _KEPT_BROADCASTS - 1}")
        if time.monotonic() - self._beat_at > _HEARTBEAT_SECONDS / 3:
            self._store.add(f"{self._prefix}/beat", 1)
            self._beat_at = time.monotonic()

    def receive(self) -> Iterator[HostMessage]:
        for _ in range(self._store.queue_len(f"{self._prefix}/up")):
            body = self._store.queue_pop(f"{self._prefix}/up", False)  # to block would take another round trip
            host_message = msgspec.msgpack.decode(body, type=HostMessage)
            if host_message.format != FORMAT:
                raise ValueError(f"{host_message.host} has another version of instep")
            if keys := host_message.pieces:
                host_message = msgspec.msgpack.decode(b"".join(map(self._store.get, keys)), type=HostMessage)
                for key in keys:
                    self._store.delete_key(key)
            yield host_message


class Relay(threading.Thread):
    """Either end on its own thread. The watcher only touches the two queues and the flags.

    Each turn takes a core from the job for a moment. So while all is well there is one for each tick of the watcher:
    the judge's end wakes its watcher, and any other is woken by its watcher.
    """

    def __init__(
        self,
        address: tuple[str, int],
        job: str,
        world: int,
        is_hub: bool,
        ranks: list[int],
        on_news: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(name="instep relay", daemon=True)
        self.outbox: deque[list[Any]] = deque()
        self.inbox: deque[Any] = deque()
        self.is_hub = is_hub
        self.finishing = False  # what is in the outbox is the last that this watcher has to say
        self.said_last = False
        self.contact = time.monotonic()  # when the other end last gave a sign of life
        self.failure = ""
        self._address, self._job, self._interval, self._ranks = address, job, interval(world), ranks
        self._wake, self._stopped = threading.Event(), False
        self._on_news, self._hurried_until = on_news, 0.0

    def post(self, messages: list[Any]) -> None:
        if len(self.outbox) > _BACKLOG:
            self.failure, self._stopped = "instep on rank 0's host has been unreachable for too long", True
        elif messages:
            self.outbox.append(messages)
            self._wake.set()

    def hurry(self) -> None:
        if time.monotonic() > self._hurried_until:
            self._wake.set()
        self._hurried_until = time.monotonic() + _HURRY_SECONDS

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def run(self) -> None:
        try:
            store = connect(self._address)
            self.contact = time.monotonic()
            if self.is_hub:
                self._serve(Hub(store, self._job))
            else:
                self._report(Uplink(store, self._job, socket.gethostname()))
        except Exception as error:
            self.failure = str(error).partition("\n")[0]

    def _turns(self) -> Iterator[None]:
        while not self._stopped:
            had_messages = bool(self.outbox)
            yield
            if self.inbox:
                self._on_news()
            self._wake.wait(self._pause(had_messages))
            self._wake.clear()
        yield

    def _pause(self, had_messages: bool) -> float:
        if time.monotonic() < self._hurried_until:
            return self._interval
        if self.is_hub:
            return max(self._interval, 0.95 * TICK_SECONDS)  # just before the watcher would wake by itself
        return self._interval + 1.2 * TICK_SECONDS * had_messages  # ranks that are moving will soon have more to say

    def _drain(self) -> list[Any]:
        return [message for _ in range(len(self.outbox)) for message in self.outbox.popleft()]

    def _serve(self, hub: Hub) -> None:
        for _ in self._turns():
            hub.send(self._drain())
            self.inbox.extend(hub.receive())
            self.contact = time.monotonic()

    def _report(self, uplink: Uplink) -> None:
        beat, checked = 0, 0.0
        for _ in self._turns():
            if time.monotonic() - checked > _HEARTBEAT_SECONDS:
                beat, previous, checked = uplink.judge_beat(), beat, time.monotonic()
                self.contact = checked if beat != previous else self.contact
            # Nobody would empty the queue of a judge that is gone, and it lives in the job's store.
            if time.monotonic() - self.contact < LOST_SECONDS:
                last = self.finishing
                uplink.send(self._ranks, self._drain(), last and not self.said_last)
                self.said_last = last
            self.inbox.extend(uplink.receive())
