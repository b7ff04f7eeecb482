"""Reads a folder of fingerprints, a bounded piece at a time. Anything that does not add up is a RecordError."""

from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from instep.instrument.log import Reader, RecordError
from instep.record import command_line, events

_LARGEST_WORLD = 1 << 20  # a file that claims more ranks is damaged


class ProcessRecord(NamedTuple):
    path: Path
    start: events.Start


class Recording(NamedTuple):
    folder: Path
    ranks: dict[int, list[ProcessRecord]]  # a rank has several after restarts, or when one command ran several jobs
    world: int
    left_out: int  # processes beside the ranks
    truncated: list[Path]  # files that end before their first entry

    @property
    def plan(self) -> events.RecordPlan:
        return next(iter(self.ranks.values()))[0].start.plan

    @property
    def format(self) -> int:
        return min(process.start.format for attempts in self.ranks.values() for process in attempts)


def open_folder(folder: Path) -> Recording:
    """Files gathered from several hosts may lie side by side, or in a subfolder for each host."""
    if not folder.is_dir():
        raise RecordError(f"{folder} is not a folder" if folder.exists() else f"{folder} does not exist")
    paths = [path for depth in ("", "*/", "*/*/") for path in sorted(folder.glob(f"{depth}[!.]*{events.SUFFIX}"))]
    if not paths:
        raise RecordError(f"{folder} holds no record: make one with `instep run --record DIR`")
    # Hosts that shared a disk all have each file, though one may have been copied while it still grew.
    longest = {path.name: path for path in sorted(paths, key=lambda path: path.stat().st_size)}
    starts = {path: _start_of(path) for path in longest.values()}
    truncated = [path for path, start in starts.items() if start is None]
    processes = sorted((ProcessRecord(path, start) for path, start in starts.items() if start), key=_age)
    if not processes:
        raise RecordError(f"{truncated[0]} is not a record, or was truncated before its first entry")
    members = [each for each in processes if each.start.rank is not None]
    chosen = members or [each for each in processes if each.start.process == "MainProcess"]
    chosen = chosen or sorted(processes, key=lambda each: each.start.process)
    ranks = defaultdict(list)
    for process in chosen:
        ranks[process.start.rank or 0].append(process)
    for rank, attempts in ranks.items():
        launches = {each.start.restart: each.start.plan.launch for each in attempts}  # a restart may move a rank
        if other := next((each for each in attempts if each.start.plan.launch != launches[each.start.restart]), None):
            raise RecordError(
                f"{folder} holds more than one run: {other.path} and {attempts[-1].path} are both rank {rank}"
            )
    if len({(each.start.plan.depth, each.start.plan.first, each.start.plan.last) for each in chosen}) > 1:
        raise RecordError(f"{folder} holds more than one run: its files were recorded at different depths or steps")
    world = max(each.start.world for each in chosen)
    return Recording(folder, dict(sorted(ranks.items())), world, len(processes) - len(chosen), truncated)


def _age(process: ProcessRecord) -> tuple[int, float]:
    return process.start.restart, process.start.began


def _start_of(path: Path) -> events.Start | None:
    start = next(iter(Reader(path, events.LogEntry)), None)
    if start is None:
        return None
    if not isinstance(start, events.Start) or not (start.rank or 0) < start.world <= _LARGEST_WORLD:
        raise RecordError(f"{path} is damaged: its first entry does not say whose record it is")
    if not events.OLDEST_FORMAT <= start.format <= events.FORMAT:
        advice = "upgrade it" if start.format > events.FORMAT else "record the run again"
        raise RecordError(
            f"{path} has fingerprints of format {start.format}, and this instep reads {events.FORMAT}: {advice}"
        )
    if start.format == 1:  # it may hold secrets, which must not reach a report
        start.plan = msgspec.structs.replace(start.plan, command=command_line.without_text(start.plan.command))
    return start


class EventChunk(NamedTuple):
    """Consecutive events of one step, still as bytes."""

    ids: bytes
    values: bytes
    links: bytes


class EventReader:
    """One process's events in order. The tables, facts and gaps are those read so far."""

    def __init__(self, path: Path, first: int = 0) -> None:
        """`first` is added to each step, for a run that was resumed after so many."""
        self.path, self.first = path, first
        self.sites: list[events.Site] = []
        self.layouts: list[str] = []
        self._facts: deque[events.Facts] = deque(maxlen=4)
        self.gaps: list[str] = []
        self.end: events.End | None = None
        self.finished = -1  # the last step that was taken to its end
        self._chunks = self._read()
        self._next = next(self._chunks, None)

    @property
    def step(self) -> int | None:
        """That of the next events."""
        return self._next.step if self._next else None

    def take(self, step: int, most: int) -> EventChunk:
        """About `most` further events of the step; none once it is over."""
        ids, values, links, count = [], [], [], 0
        while self._next and self._next.step == step and count < most:
            ids.append(self._next.ids)
            values.append(self._next.values)
            links.append(self._next.links)
            count += len(self._next.ids) // events.ID_BYTES
            self.finished = step if self._next.ends_step else self.finished
            self._next = next(self._chunks, None)
        return EventChunk(b"".join(ids), b"".join(values), b"".join(links))

    def arrays(self, chunk: EventChunk) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        ids = np.frombuffer(chunk.ids, events.ID_TYPE).reshape(-1, 2)
        if len(ids) and (
            ids[:, events.SITE].max() >= len(self.sites) or ids[:, events.LAYOUT].max() >= len(self.layouts)
        ):
            raise RecordError(f"{self.path} is damaged: an event refers to nothing")
        links = np.frombuffer(chunk.links, events.ID_TYPE).reshape(-1, 2)
        return ids, np.frombuffer(chunk.values, events.VALUE_TYPE).reshape(-1, 4), links

    def _read(self) -> Iterator[events.Events]:
        entries = iter(Reader(self.path, events.LogEntry))
        start = next(entries, None)
        count, step = 0, start.plan.first if isinstance(start, events.Start) else -1
        for entry in entries:
            if self.end is None and isinstance(entry, events.Events) and (entry.number, entry.step) == (count, step):
                rows, stray = divmod(len(entry.ids), events.ID_BYTES)
                if stray or len(entry.values) != rows * events.VALUE_BYTES or len(entry.links) % events.LINK_BYTES:
                    raise RecordError(f"{self.path} is damaged in step {step}")
                count, step = count + 1, step + entry.ends_step
                self.sites += entry.sites
                self.layouts += entry.layouts
                entry.step += self.first
                yield entry
            elif isinstance(entry, events.Facts):
                entry.step += self.first
                self._facts.append(entry)
            elif isinstance(entry, events.Gap):
                self.gaps.append(entry.reason)
            elif isinstance(entry, events.End) and entry.chunks == count:
                self.end = entry
            else:
                raise RecordError(f"{self.path} is damaged: entries are missing or out of order in step {step}")

    def facts_at(self, step: int) -> dict[str, str]:
        """The step must have been taken."""
        return next((each.values for each in reversed(self._facts) if each.step <= step), {})
