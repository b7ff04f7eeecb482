"""One launch of the script: its processes, their records as they are written, and how it ended."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from multiprocessing.connection import wait
from pathlib import Path
from threading import Event
from typing import Any, Literal

import psutil

from instep.check import events as check_events
from instep.check.fake_cuda.substitutions import TEXTS
from instep.check.launch import crashes
from instep.check.launch.fork_requests import Fork
from instep.check.launch.plan import Variation
from instep.check.launch_events import Rank, Run
from instep.check.sandbox.saved_files import SavedFiles
from instep.instrument.log import Reader
from instep.report import Report

Ending = Literal["finished", "stopped", "retry", "hung", "crashed", "timed out", "no space", "no memory"]

_POLL_SECONDS = 0.02
_IDLE_SECONDS = 2.0  # how long the others may do nothing, once a rank has been stopped
_IDLE_CPU_SECONDS = 0.1  # what the guard's threads may use in that time
# A rank that waits for a GPU spins. It is taken to wait once nothing has been recorded for this long,
_SILENT_SECONDS = 15.0
_SILENT_TIMES_LONGEST = 2  # and for this many times the longest silence since the first step
_GRACE_SECONDS = 0.5  # for the guard to explain a rank's death


@dataclass
class Launch:
    directory: Path
    variation: Variation
    ending: Ending = "finished"
    run: Run = field(default_factory=lambda: Run([], []))
    guard: Report = field(default_factory=Report)
    statuses: list[int | None] = field(default_factory=list)
    failed: int = 0  # the process that crashed first
    seconds: float = 0.0
    training_seconds: float = 0.0  # from the first forward pass
    better_methods: list[Any] = field(default_factory=list)  # of the sandbox, if it may have caused a crash
    shortage: str | None = None  # what had no space left
    remarks: list[str] = field(default_factory=list)
    is_altered: bool = False  # instep changed what the script computes, after a launch without that had not crashed
    is_simulated: bool = False  # its GPUs
    was_refused: bool = False  # it crashed of something that the sandbox refuses
    files: SavedFiles | None = None  # those that it left, if it was asked to save them
    written: dict[str, int] = field(default_factory=dict)  # if it was audited: its files, and when each last changed

    @property
    def ranks(self) -> list[Rank]:
        return self.run.ranks

    @property
    def world(self) -> int:
        return len(self.ranks)

    @property
    def steps(self) -> int:
        """The optimizer steps that every rank finished."""
        return min((len(rank.of(check_events.Stepped)) for rank in self.ranks), default=0)

    def seconds_for(self, batches: int) -> float:
        """A guess at how long so many more batches would take on this machine."""
        return batches * self.training_seconds / max(len(self.ranks[-1].of(check_events.Forward)), 1)

    def work_for(self, batches: int) -> int:
        """About how many multiply-adds so many more batches would take. Only an audited launch counts them."""
        counts = [each for rank in self.ranks for each in rank.of(check_events.Work)[-1:]]
        return max((batches * each.multiply_adds // max(each.forwards, 1) for each in counts), default=0)

    @property
    def was_too_heavy(self) -> bool:
        """Whether it was stopped before its limit of steps, by a limit that only the first launch has."""
        return any(stop.reason in ("work", "time") for stop in self.run.everywhere(check_events.Stopped))

    @property
    def crash(self) -> crashes.Crash:
        """How the process that failed first ended."""
        recorded = _exception_of(self.failed, self.run)
        status, circumstances = self.statuses[self.failed] or 0, (self.is_altered, self.is_simulated, self.was_refused)
        return crashes.Crash(recorded, self.output(self.failed), status, *circumstances)

    @property
    def used_gpus(self) -> bool:
        return check_events.Remark("substituted", TEXTS["deterministic"]) in self.run.everywhere(check_events.Remark)

    @property
    def problem(self) -> str | None:
        if self.ending == "crashed":
            return self.crash.sentence()
        return self.shortage or _PROBLEMS.get(self.ending) or self.run.damage

    def output(self, rank: int) -> str:
        """What a rank printed. Ranks that the script started itself share one output."""
        return crashes.end_of(output_path(self.directory, min(rank, len(self.statuses) - 1)))


_PROBLEMS = {
    "hung": "the ranks hung",
    "timed out": "the script ran past the time limit; give it a smaller model or fewer steps, or raise --timeout",
    "retry": "the script did not start its ranks as it had before",
}
# How gloo says that a peer has gone. A rank that fails so is not the one that failed first.
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Failed to recv")


def _exception_of(process: int, run: Run) -> check_events.Crashed | None:
    """Of a process that the driver started, whose lineage is its number."""
    found = (each.of(check_events.Crashed) for each in run.processes if each.lineage == str(process))
    return next(chain.from_iterable(found), None)


def output_path(directory: Path, process: int) -> Path:
    return directory / f"output-{process}.log"


class Supervisor:
    """Follows a launch until it has ended, or has nothing more to give."""

    def __init__(self, launch: Launch, forks: list[Fork], halted: Event, is_void: Callable[[], bool]) -> None:
        self._launch, self._forks, self._halted, self._is_void = launch, forks, halted, is_void
        self._files: dict[Path, tuple[Reader, list[check_events.Event]]] = {}
        self._stopped = self._steps = 0
        self._world = len(forks)
        self._retry = False
        self._first_forward: float | None = None  # when it was read
        self._busy = (0.0, 0.0)  # CPU seconds, and when they last grew
        self._heard, self._longest_silence = time.monotonic(), 0.0

    def follow(self, timeout: float, progress: Callable[[int], None]) -> None:
        began = time.monotonic()
        while (ending := self._ending()) is None and time.monotonic() < began + timeout:
            progress(self._steps // self._world)
            wait([fork.line for fork in self._forks if fork.status is None], _POLL_SECONDS)
        self._launch.ending, self._launch.seconds = ending or "timed out", time.monotonic() - began
        self._launch.training_seconds = time.monotonic() - (self._first_forward or began)
        self._launch.statuses = [fork.status for fork in self._forks]

    def collect(self) -> None:
        """Call this once the processes are gone."""
        self._read()
        self._launch.run = Run.sort(events for _, events in self._files.values())

    def _ending(self) -> Ending | None:
        statuses = [fork.poll() for fork in self._forks]
        self._read()
        if self._halted.is_set():
            return "hung"
        if self._retry or self._is_void():
            return "retry"
        if failed := [index for index, status in enumerate(statuses) if status]:
            self._launch.statuses = statuses
            self._launch.failed = self._first_to_fail(failed)
            return "hung" if self._halted.wait(_GRACE_SECONDS) else "crashed"
        if None not in statuses:
            return "finished"
        if self._stopped and (self._stopped + statuses.count(0) >= self._world or self._is_idle() or self._is_silent()):
            return "stopped"
        return None

    def _first_to_fail(self, failed: list[int]) -> int:
        run = Run.sort(events for _, events in self._files.values())

        def lost_a_peer(process: int) -> bool:
            raised = _exception_of(process, run)
            return bool(_LOST_PEER.search(raised.traceback if raised else self._launch.output(process)))

        return min(failed, key=lost_a_peer)

    def _read(self) -> None:
        for path in self._launch.directory.glob(f"*{check_events.SUFFIX}"):
            if path not in self._files:
                self._files[path] = Reader(path, check_events.Event), []
            reader, events = self._files[path]
            for event in reader:
                events.append(event)
                self._hear()
                self._steps += isinstance(event, check_events.Stepped)
                self._stopped += isinstance(event, check_events.Stopped)
                self._retry |= isinstance(event, check_events.Retry)
                if self._first_forward is None and isinstance(event, check_events.Forward):
                    self._first_forward = self._heard
                if isinstance(event, check_events.Joined):
                    self._world = max(self._world, event.world)

    def _hear(self) -> None:
        before, self._heard = self._heard, time.monotonic()
        if self._steps:
            self._longest_silence = max(self._longest_silence, self._heard - before)

    def _is_silent(self) -> bool:
        return time.monotonic() - self._heard > max(_SILENT_SECONDS, _SILENT_TIMES_LONGEST * self._longest_silence)

    def _is_idle(self) -> bool:
        """Ranks that step at different rates stop apart, and the later one then waits for ever."""
        seconds, is_running = 0.0, False
        for path in self._files:
            with suppress(psutil.Error):
                process = psutil.Process(int(path.name.partition("-")[0]))
                seconds += sum(process.cpu_times()[:2])
                is_running |= process.status() == psutil.STATUS_RUNNING  # on a busy machine it may get no CPU time
        if is_running or abs(seconds - self._busy[0]) > _IDLE_CPU_SECONDS:
            self._busy = seconds, time.monotonic()
        return time.monotonic() - self._busy[1] > _IDLE_SECONDS
