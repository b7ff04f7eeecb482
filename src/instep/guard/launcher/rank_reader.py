"""Follows one rank's files, and turns them into what the judge needs."""

import os
import time
from array import array
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from instep.guard import events
from instep.guard.events import (
    HOST,
    LATER,
    THREAD,
    BackwardGraph,
    Collective,
    GuardFailed,
    LoopOrder,
    Muted,
    RankEnded,
    RankJoined,
    ReplicaSet,
    Snapshot,
    SourceFile,
)
from instep.guard.messages import HISTORY, CallRun, PendingCall, PendingCalls, RankProgress, TraceExcerpt, TraceRequest
from instep.guard.ring import RankFiles, Ring
from instep.instrument.log import Reader

_QUIET_SECONDS = 0.09
_MOVES_A_SECOND = 250_000  # that all ranks together may send the judge
_WINDOW = 1 << 15  # events in a trace excerpt
_EVENTS_AFTER = 512  # of them after the event that was asked for
_STREAM_TAIL = 256
_GRAPHS = 6
_ROOTLESS = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all"}


class RankReader:
    def __init__(self, log: Path, joined: RankJoined, entries: Reader) -> None:
        self.joined = joined
        self.files = RankFiles(log)
        self.ring = Ring(self.files.ring)
        self.process = _process(joined.pid)
        self.exited = False
        self.ended: RankEnded | None = None
        self._entries = entries
        self._known: list[SourceFile | Muted | LoopOrder | ReplicaSet] = []
        self._calls: dict[int, Collective] = {}
        self._labels: dict[int, int] = {}
        self._lanes: dict[int, set[str]] = {}
        self._orders: dict[int, int] = {}
        self._possible_copies: set[int] = set()
        self._rows = array("q")  # of the next sample
        self._tallies: Counter[int] | None = Counter()
        self._read = self._step = 0
        self._last = self._last_wait = 0  # codes of the main thread's last event, and of the last on which it blocked
        self._on_streams: deque[tuple[int, int]] = deque(maxlen=_STREAM_TAIL)
        self._unawaited: dict[int, int] = {}  # by channel, the last asynchronous call
        self._moved_at, self._sent_pending = time.monotonic(), False
        self.requested_at = 0.0

    def poll(self, now: float) -> RankProgress | None:
        """What is new. The order matters: a code is in the ring only after its meaning is in the log."""
        if self.exited:
            return None
        self.exited = not _is_alive(self.process)
        progress, was = RankProgress(self.joined.rank, exited=self.exited), self.ended
        self._read_log(progress)
        stop = self.ring.count
        self._read_log(progress)
        self._read_events(stop, progress)
        if self.exited and not self.ended:
            self.ended = RankEnded("vanished")
        progress.fate = self.ended.fate if self.ended else "running"
        if progress.moved:
            self._moved_at, self._sent_pending = now, False
        quiet = _QUIET_SECONDS + len(self._on_streams) * self.joined.world / _MOVES_A_SECOND
        if self.ended is not was or (not self._sent_pending and now - self._moved_at > quiet):
            progress.pending, self._sent_pending = self._pending(), True
        return None if progress == RankProgress(progress.rank, progress.fate) else progress

    def _read_log(self, progress: RankProgress) -> None:
        for entry in self._entries:
            match entry:
                case Collective():
                    self._calls[entry.number], self._labels[entry.number] = entry, _label(entry)
                    if entry.channel.key not in self._lanes:
                        progress.channels.append(entry.channel)
                    self._lanes.setdefault(entry.channel.key, set()).add(entry.lane)
                case events.Unchecked():
                    progress.unchecked.append(entry)
                case events.OptimizerLayout():
                    progress.layouts.append(entry)
                    self._possible_copies.update(entry.parameters)
                case RankEnded():
                    self.ended = entry
                case GuardFailed():
                    progress.failure = entry.reason
                case _:
                    self._known.append(entry)

    def _read_events(self, stop: int, progress: RankProgress) -> None:
        first, logged = self.ring.read(self._read, stop)
        if first != self._read:
            self._tallies = None
            self._on_streams.clear()
            del self._rows[:]
        self._read = stop
        codes = logged[::2].tolist()
        if self._tallies is not None:
            self._tallies.update(code for code in codes if code <= events.BODY)
        runs: dict[int, tuple[int, array, array]] = {}
        for code, value in zip(codes, logged[1::2], strict=True):
            tag = code & ~events.BODY
            if tag in (events.ISSUE, events.WAIT):
                call = self._calls[events.call_of(code)]
                if tag == events.ISSUE:
                    self._add_to_run(runs, call, code & events.INDEX, value)
                if call.lane == THREAD:
                    continue
                if tag == events.ISSUE and not call.synchronous:
                    self._unawaited[call.channel.key] = code
                if not call.channel.blocks_host:
                    self._on_streams.append((code, value))
                elif tag == events.WAIT or call.synchronous:
                    self._last_wait = code
            elif tag:
                self._note(tag, code, value, progress)
            self._last, progress.moved = code, True
        progress.runs = {
            key: CallRun(start, bytes(words), bytes(labels)) for key, (start, words, labels) in runs.items()
        }

    def _add_to_run(self, runs: dict[int, tuple[int, array, array]], call: Collective, index: int, size: int) -> None:
        run = runs.get(call.channel.key)
        if not run or run[0] + len(run[1]) != index:
            run = runs[call.channel.key] = index, array("q"), array("q")
        label = self._labels[call.number]
        run[1].append(call.signature | size & events.SIZE)
        run[2].append(label and label | sum(self._orders.get(loop, 0) for loop in call.loops) % (1 << 30))

    def _note(self, tag: int, code: int, value: int, progress: RankProgress) -> None:
        if tag == events.ORDER:
            self._orders[code] = value
        elif tag == events.STEP:
            self._step = value
        elif tag == events.ROW:
            self._rows.extend((code, value))
        elif tag == events.SAMPLE:
            replica_set, rows, self._rows = events.set_of(code & events.BODY), self._rows, array("q")
            if replica_set in self._possible_copies:
                rows.extend((code, value))
                progress.rows[replica_set] = progress.rows.get(replica_set, b"") + bytes(rows)
            else:
                rows = array("q", [code & events.BODY, value])
                progress.samples[replica_set] = progress.samples.get(replica_set, b"") + bytes(rows)
        elif tag < 0:
            progress.failure = "a rank could not write to its log"

    def _pending(self) -> PendingCalls:
        lost_peer = self.ended and self.ended.fate == "lost_peer"
        waits = self._last_wait and (self._last == self._last_wait or lost_peer)
        logged = [*self._on_streams, *([(self._last_wait, 0)] if waits else [])]
        moves = [self._pending_call(*event) for event in logged]
        for code in self._unawaited.values():
            if lost_peer or (self._calls[events.call_of(code)].awaited and not self.ended):
                moves.append(replace(self._pending_call(code, 0), lane=LATER, issues=False, waits=True))
        if self._last & ~events.BODY == events.ISSUE and not self._last & events.INDEX:
            channel = self._calls[events.call_of(self._last)].channel
            if not (channel.blocks_host or channel.pair or self.ended):
                # NCCL may set up a communicator in its first call, which holds the host until all members are there.
                moves.append(replace(self._pending_call(self._last, 0), lane=HOST, issues=False, waits=True))
        return PendingCalls(moves, {key: [*each] for key, each in self._lanes.items()})

    def _pending_call(self, code: int, stream: int) -> PendingCall:
        call, issues = self._calls[events.call_of(code)], code & ~events.BODY == events.ISSUE
        lane = call.lane if issues or call.lane == HOST else events.stream_lane(stream)
        return PendingCall(
            lane,
            call.channel.key,
            code & events.INDEX,
            issues,
            call.synchronous or not issues,
            call.op,
            call.root,
        )

    def request_snapshot(self) -> None:
        """Ask the rank for a snapshot. One that has ended left its last one behind."""
        self.requested_at = time.monotonic()
        if not self.ended:
            self.files.snapshot.unlink(missing_ok=True)
        with suppress(OSError):
            snapshot_requests = os.open(self.files.snapshot_requests, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(snapshot_requests, b"?")
            finally:
                os.close(snapshot_requests)

    def snapshot(self) -> Snapshot | None:
        with suppress(FileNotFoundError):
            return msgspec.msgpack.decode(self.files.snapshot.read_bytes(), type=Snapshot)
        return None

    def excerpt(self, ask: TraceRequest) -> TraceExcerpt:
        first, logged = self.ring.read(self._read - (Ring.CAPACITY if not ask.brief else _STREAM_TAIL), self._read)
        codes = logged[::2].tolist()
        stop = min(self._find(ask, codes) + _EVENTS_AFTER, len(codes))
        start = max(stop - _WINDOW, 0)
        window = codes[start:stop]
        steps = (logged[2 * at + 1] - 1 for at in range(start, len(codes)) if codes[at] == events.STEP)
        excerpt = TraceExcerpt(
            ask.number, self.joined.rank, next(steps, self._step), bytes(logged[2 * start : 2 * stop])
        )
        excerpt.from_start, excerpt.ended, excerpt.snapshot = first + start == 0, self.ended, self.snapshot()
        used = {events.call_of(code) for code in window if code & ~events.BODY in (events.ISSUE, events.WAIT)}
        excerpt.calls = [self._calls[number] for number in used]
        if excerpt.snapshot:
            excerpt.snapshot.samples = _up_to(ask.sample, excerpt.snapshot.samples)
        if not ask.brief:
            self._add_context(excerpt, window, Counter(codes[start:]))
        return excerpt

    def _find(self, ask: TraceRequest, codes: list[int]) -> int:
        wanted = {events.SAMPLE | ask.sample} if ask.sample is not None else set()
        if ask.entry:
            numbers = (number for number, call in self._calls.items() if call.channel.key == ask.entry[0])
            wanted = {events.ISSUE | number << events.INDEX_BITS | ask.entry[1] for number in numbers}
        return (
            next((at for at in range(len(codes) - 1, -1, -1) if codes[at] in wanted), len(codes))
            if wanted
            else len(codes)
        )

    def _add_context(self, excerpt: TraceExcerpt, window: list[int], since: Counter[int]) -> None:
        excerpt.tallies = None if self._tallies is None else dict(self._tallies - since)
        files = {events.site_of(code)[0] for code in {*window, *(self._tallies or ())} if code <= events.BODY}
        excerpt.sources = [each for each in self._known if isinstance(each, SourceFile) and each.key in files]
        excerpt.muted = [each for each in self._known if isinstance(each, Muted)]
        excerpt.orders = [each for each in self._known if isinstance(each, LoopOrder)]
        excerpt.replica_sets = [each for each in self._known if isinstance(each, ReplicaSet)]
        passes = dict.fromkeys(
            code & events.BODY for code in reversed(window) if code & ~events.BODY == events.BACKWARD
        )
        stored = dict(
            msgspec.msgpack.decode(path.read_bytes(), type=tuple[int, BackwardGraph]) for path in self.files.graphs()
        )
        excerpt.graphs = {key: stored[key] for key in [*passes][:_GRAPHS] if key in stored}

    def discard(self) -> None:
        for path in self.files.log.parent.glob(f"{self.files.log.stem}.*"):
            path.unlink(missing_ok=True)


def _label(call: Collective) -> int:
    """Only calls that the user makes to combine values can be confused with one another unnoticed."""
    if call.origin != "user" or not call.stack or call.channel.pair or call.carries_objects:
        return 0
    if call.op not in _ROOTLESS and not call.loops:
        return 0
    return events.key([(place.line, place.source) for place in call.stack], bits=32) << 30 | 1 << 62


def _up_to(key: int | None, samples: list[events.Sample]) -> list[events.Sample]:
    at = next((at for at, sample in enumerate(samples) if sample.key == key), None)
    return (
        []
        if at is None
        else [each for each in samples[: at + 1] if each.replica_set == samples[at].replica_set][-HISTORY:]
    )


def _process(pid: int) -> psutil.Process | None:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid)
    return None


def _is_alive(process: psutil.Process | None) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process is not None and process.status() != psutil.STATUS_ZOMBIE
    return False
