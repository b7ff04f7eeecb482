"""One run of the command in a sandbox, which stops at each step that may be a training job."""

import select
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path

import psutil

from instep.check import sandbox
from instep.check.command import requests, surroundings
from instep.check.command.requests import Program, ProgramRequest
from instep.check.job import CheckJob
from instep.check.launch import crashes
from instep.check.launch.scratch import Scratch
from instep.check.sandbox.plan import Method
from instep.check.sandbox.saved_files import SavedFiles

_LATER_SECONDS = 60.0  # for the steps between one job and the next, and for one that was left in the background
_BACKGROUND_SECONDS = 3.0  # for a program that was left in the background to load torch
_SURVEY_SECONDS = 0.25
_LEAST_FREE_BYTES = 2**29  # with less, the kernel would soon end some process, and perhaps not one of ours


class Execution:
    def __init__(
        self, words: Sequence[str], job: CheckJob, methods: Sequence[Method], copies_mapped_files: bool
    ) -> None:
        self._words, self._job = list(words), job
        self._methods, self._copies_mapped_files = methods, copies_mapped_files
        self.status: int | None = None  # of the command, once it has ended
        self.problem: str | None = None  # why it was stopped
        self.has_job = False
        self._steps: dict[int, tuple[Program, SavedFiles]] = {}  # by when they began, with the files as they were then
        self._pythons: set[int] = set()
        self._command_lines: set[tuple[str, ...]] = set()
        self._numbers = count()

    def __enter__(self) -> "Execution":
        with ExitStack() as cleanup:
            self._scratch = Scratch()
            cleanup.callback(self._scratch.close)
            folder = self._scratch.directory
            self._shared, self._log = folder / "requests", folder / "output.log"
            self._shared.mkdir()
            self.box = sandbox.Sandbox(
                shared=[self._shared],
                network=self._job.allow_network,
                unprotected=not self._job.sandbox,
                arguments=[*self._words, *surroundings.places()],
                methods=self._methods,
                copies_mapped_files=self._copies_mapped_files,
                for_command=True,
            )
            cleanup.enter_context(self.box)
            self.surroundings = surroundings.Surroundings(folder, self._shared, self.box, self._job.nproc)
            self._root = cleanup.enter_context(self._start())
            self.box.limit_signals_to(self._root.pid)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _start(self) -> subprocess.Popen[bytes]:
        settings = requests.CommandSettings(
            words=self._words,
            environment=self.surroundings.environment,
            sandbox=self.box.environment,
            devices=self._job.nproc,
        )
        requests.write(self._shared / "settings.json", settings)
        with open(self._log, "ab") as log:
            return subprocess.Popen(
                [sys.executable, "-BP", "-m", "instep.check.command.root", str(self._shared)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                pass_fds=[self._scratch.hold],
                start_new_session=True,  # Ctrl-C is for the driver, which cleans up
            )

    @property
    def output(self) -> str:
        return crashes.end_of(self._log)

    def new_folder(self) -> Path:
        """For files that are saved. It lasts as long as this run."""
        return self._scratch.directory / f"files-{next(self._numbers)}"

    def is_all_that_is_left(self, pid: int) -> bool:
        """Whether nothing of the command can run after this process."""
        return [each.pid for each in self._processes()] == [pid]

    def take_over_from(self, files: SavedFiles | None) -> None:
        """After a job. The next steps see what it wrote, and must not publish that or report it as a real result."""
        self.has_job = True
        self.box.close_network()
        self.surroundings.note_a_checked_job()
        if files:
            self.box.files.restore(files)

    def stops(self) -> Iterator[tuple[ProgramRequest, SavedFiles, Callable[[bool], None]]]:
        """Each with the files as its step found them, and the function that says whether the step goes on."""
        self._answered = surveyed = time.monotonic()
        while not self.problem:
            is_over = self._has_ended()
            for path, request in requests.pending(self._shared):
                if psutil.pid_exists(request.pid):
                    step, files = self._remember(request)
                    if request.reason != "started":
                        yield ProgramRequest(request.reason, step, request.pid), files, partial(requests.answer, path)
                        self._answered, is_over = time.monotonic(), False
                        continue
                requests.answer(path, True)
            if is_over:
                return
            if time.monotonic() > surveyed + _SURVEY_SECONDS:
                surveyed = time.monotonic()
                self.problem = self._survey() or self._lateness(surveyed - self._answered)
            time.sleep(requests.POLL_SECONDS)

    def _remember(self, request: ProgramRequest) -> tuple[Program, SavedFiles]:
        self._pythons.add(request.pid)
        with suppress(psutil.Error):
            self._command_lines.add(tuple(psutil.Process(request.pid).cmdline()))
        if request.step.began not in self._steps:
            self._steps[request.step.began] = request.step, self.box.files.save(self.new_folder())
        return self._steps[request.step.began]

    def _has_ended(self) -> bool:
        """A job may have been put in the background. So may a monitor or a log viewer, which never ends."""
        assert self._root.stdout
        if self.status is None and select.select([self._root.stdout], [], [], 0)[0]:
            self.status = int(self._root.stdout.readline() or 1)
            self._ended = time.monotonic()
        if self.status is None or self._root.poll() is not None:
            return self.status is not None
        if not self.has_job:
            return self.status != 0
        is_loading = any(each.pid in self._pythons and _has_torch(each) for each in self._processes())
        return not is_loading and time.monotonic() > max(self._ended, self._answered) + _BACKGROUND_SECONDS

    def _processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return psutil.Process(self._root.pid).children(recursive=True)
        return []

    def _survey(self) -> str | None:
        if self.box.is_void():
            return self.box.shortage("") or "a step wrote to a large file that it had mapped"
        memory, held = psutil.virtual_memory(), 0
        for process in self._processes():
            with suppress(psutil.Error):
                held += process.memory_info().rss
                if self._is_unobserved(process):
                    return (
                        f"the command loads torch in {process.cmdline()[0]}, which is not the Python that runs instep "
                        f"({sys.executable}); install instep for that Python, and run `python -m instep check` with it"
                    )
        if memory.available < _LEAST_FREE_BYTES and held > memory.total // 2:
            return "a step of the command was about to use up this machine's memory"
        return None

    def _is_unobserved(self, process: psutil.Process) -> bool:
        """A fork of an observed process has that one's command line, and a zombie has none."""
        if process.pid in self._pythons or (words := tuple(process.cmdline())) in self._command_lines:
            return False
        return _has_torch(process) and bool(words)

    def _lateness(self, seconds: float) -> str | None:
        is_later = self.has_job or self.status is not None
        limit = min(self._job.timeout, _LATER_SECONDS) if is_later else self._job.timeout
        if seconds <= limit:
            return None
        names = []
        for process in self._processes():
            with suppress(psutil.Error):
                names += [] if process.children() else [process.name()]
        running = f", running {', '.join(dict.fromkeys(names))}" if names else ""
        if self.has_job:
            return f"the command went on for {limit:g} s after the job{running}; leave that out to check the rest"
        advice = "" if is_later else "; raise --timeout if its first steps need longer"
        return f"the command started no training job in {limit:g} s{running}{advice}"


def _has_torch(process: psutil.Process) -> bool:
    with suppress(OSError):
        return b"libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes()
    return False
