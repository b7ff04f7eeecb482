"""Watches the ranks that one launcher starts, from a thread of that launcher."""

import os
import shutil
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from types import TracebackType

import msgspec
import psutil

from instep.guard.events import LogEntry, Snapshot
from instep.guard.launcher.job import KINDS, WatchedJob
from instep.guard.launcher.judge import JobJudge
from instep.guard.launcher.rank_reader import RankReader
from instep.guard.launcher.relay import LOST_SECONDS, TICK_SECONDS
from instep.guard.launcher.temporary_folder import FolderRemover
from instep.guard.messages import Downward, FindingMessage, Notice
from instep.guard.ring import DIRECTORY_VARIABLE, FAILURE_FILE, CallGate
from instep.instrument.log import Reader
from instep.report import Finding, NotChecked, Report

_URGENT_TICK_SECONDS = 0.005
_GRACE_SECONDS = 60.0  # for a rank that is not stuck, and may be writing a checkpoint, when the job must end
_SILENT_SECONDS = 5.0  # a rank that is stuck and does not answer for this long is blocked with the GIL held
_SPARE_SHARED_MEMORY = 1 << 30  # data loaders need shared memory, of which containers have little


class Listener:
    """Hears of things as they happen, on the watcher's thread."""

    def accepts(self, finding: Finding) -> bool:
        return False

    def found(self, finding: Finding, is_judge: bool) -> None:
        pass

    def noticed(self, text: str) -> None:
        pass

    def halt(self, ranks: list[psutil.Process]) -> None:
        pass


class Watcher:
    """Give `environment` to the ranks. Once `halted` is set they must be ended; afterwards, read `report`."""

    def __init__(self, listener: Listener | None = None, stop_on_drift: bool = False, explain_after: float = 60.0):
        self.report = Report()
        self.halted = threading.Event()
        self.is_judge = True  # of a job's launchers, the one with rank 0 speaks for all
        self.saw_nothing = self._attached = False
        self._listener = listener or Listener()
        self._new_judge = partial(
            JobJudge, explain_after=explain_after, stop_on_drift=stop_on_drift, accept=self._listener.accepts
        )
        self._jobs: list[WatchedJob] = []
        self._logs: dict[str, Reader | None] = {}
        self._gaps: dict[str, str] = {}
        self._examined: dict[str, str] = {}
        self._not_applicable: dict[str, str] = {}
        self._halt_by, self._stuck = 0.0, set[int]()
        self._finishing, self._told_to_end = threading.Event(), False
        self._wake = threading.Event()  # for news from another host, or the end
        self._thread = threading.Thread(target=self._run, name="instep watcher", daemon=True)

    def __enter__(self) -> "Watcher":
        has_room = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > _SPARE_SHARED_MEMORY
        self.directory = Path(tempfile.mkdtemp(prefix="instep-", dir="/dev/shm" if has_room else None))
        self.environment = {DIRECTORY_VARIABLE: str(self.directory)}
        self._remover = FolderRemover(self.directory)
        try:
            self._gate = CallGate(self.directory, create=True)
        except OSError:
            self._remover.close()
            raise
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.finish()
        self._remover.close()

    def _ranks(self) -> list[psutil.Process]:
        return [each.process for job in self._jobs for each in job.rank_readers.values() if each.process]

    def stop_judging(self) -> None:
        """The job has been told to end. Ranks that obey at different steps are no fault."""
        self._told_to_end = True

    def finish(self) -> None:
        """Judge what is left, and complete the report."""
        self._finishing.set()
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        try:
            while self._tick(time.monotonic(), self._finishing.is_set()):
                urgent = self._halt_by or any(job.urgent for job in self._jobs)
                if self._finishing.is_set():
                    time.sleep(_URGENT_TICK_SECONDS / 5)
                elif self._wake.wait(_URGENT_TICK_SECONDS if urgent else TICK_SECONDS):
                    self._wake.clear()
        except Exception as error:
            self._gaps = dict.fromkeys(KINDS, f"the guard failed: {error!r}")
            self._listener.noticed(f"the guard is off and the job goes on: {error!r}")
            if self._gate.closed:
                self._halt()
        self._sum_up()

    def _tick(self, now: float, finishing: bool) -> bool:
        self._discover()
        if self._told_to_end and not self._halt_by:
            self._gaps = dict.fromkeys(KINDS, "the job was told to end before it had finished")
            for job in self._jobs:
                job.discard()
            return False
        for job in list(self._jobs):
            for message in job.tick(now, finishing):
                self._act(job, message, now)
            if job.done and (self.halted.is_set() or not self._halt_by):
                self._retire(job)
        if self._halt_by and not self.halted.is_set() and (finishing or self._may_halt(now)):
            self._halt()
        return bool(self._jobs) or not finishing

    def _discover(self) -> None:
        present = {name for name in os.listdir(self.directory) if name.endswith(".log")}
        if present != self._logs.keys():
            new = {name: Reader(self.directory / name, LogEntry) for name in present - self._logs.keys()}
            self._logs = {name: new.get(name) or self._logs[name] for name in sorted(present)}
        for name, reader in self._logs.items():
            if reader and (joined := next(iter(reader), None)):
                self._logs[name], self._attached = None, True
                same = (job for job in self._jobs if job.name == joined.job and joined.rank not in job.rank_readers)
                if not (job := next(same, None)):
                    self._jobs.append(job := WatchedJob(joined, self._new_judge, self._wake.set))
                job.add(RankReader(reader.path, joined, reader))

    def _act(self, job: WatchedJob, message: Downward, now: float) -> None:
        if isinstance(message, Notice) and (job.judge or message.everywhere):
            self._listener.noticed(message.text)
        if isinstance(message, FindingMessage):
            finding = msgspec.json.decode(message.finding, type=Finding)
            self.report.findings.append(finding)
            self.is_judge = job.judge is not None
            if message.ends_job:
                self._gate.close()
                self._halt_by, self._stuck = now + _GRACE_SECONDS, set(message.stuck)
            self._listener.found(finding, self.is_judge)

    def _may_halt(self, now: float) -> bool:
        waited = now - self._halt_by + _GRACE_SECONDS
        warned = waited > LOST_SECONDS or all(job.others_are_warned for job in self._jobs)
        return waited > _GRACE_SECONDS or (self._all_at_rest(now) and warned)

    def _all_at_rest(self, now: float) -> bool:
        """Ranks stop at their next collective. Asking for a snapshot also has them flush their output."""
        busy = False
        for rank_reader in (
            rank_reader for job in self._jobs for rank_reader in job.rank_readers.values() if not rank_reader.exited
        ):
            requested = rank_reader.requested_at >= self._halt_by - _GRACE_SECONDS
            snapshot = rank_reader.snapshot() if requested else None
            if not self._is_at_rest(rank_reader, snapshot, now):
                busy = True
                if snapshot or not requested:
                    rank_reader.request_snapshot()
        return not busy

    def _is_at_rest(self, rank_reader: RankReader, snapshot: Snapshot | None, now: float) -> bool:
        """On NCCL the host of a rank that is stuck may still be at work, as on a checkpoint."""
        stuck = rank_reader.joined.rank in self._stuck
        if rank_reader.ended:
            stalled = snapshot and snapshot.stalled and (snapshot.in_collective or snapshot.in_device_sync)
            return bool(rank_reader.ended.fate in ("lost_peer", "unreduced") or stalled)
        if not snapshot:
            return (
                stuck
                and now - rank_reader.requested_at > _SILENT_SECONDS
                and rank_reader.requested_at >= self._halt_by - _GRACE_SECONDS
            )
        return snapshot.in_collective or snapshot.in_device_sync or (stuck and snapshot.stalled)

    def _halt(self) -> None:
        self.halted.set()
        self._listener.halt(self._ranks())

    def _retire(self, job: WatchedJob) -> None:
        self._jobs.remove(job)
        job.discard()
        self._gaps |= job.gaps()
        self._examined |= job.examined
        self._not_applicable |= job.not_applicable

    def _sum_up(self) -> None:
        if (failure := self.directory / FAILURE_FILE).exists():
            self._gaps = dict.fromkeys(KINDS, f"the guard failed: {failure.read_text('utf-8') or 'the disk is full'}")
        self.saw_nothing = not self._attached and not self._gaps
        if self.saw_nothing:
            self._gaps = dict.fromkeys(
                KINDS, "no process that instep could see joined a process group of several ranks"
            )
        found = {finding.kind for finding in self.report.errors}
        for kind in KINDS:
            if kind not in found:
                reason = "the job was ended early" if self._halt_by else self._gaps.get(kind)
                if reason:
                    self.report.not_checked.append(NotChecked(kind, reason))
                elif kind not in self._examined:
                    self.report.not_applicable[kind] = self._not_applicable[kind]
                else:
                    self.report.passed.append(kind)
                    self.report.examined[kind] = self._examined[kind]
