"""A whole check of a command: each step that may train is checked as a script, in the command's own surroundings."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from instep.check import driver, events
from instep.check.command import reports, requests
from instep.check.command.execution import Execution
from instep.check.command.reports import Checked
from instep.check.command.requests import Program, ProgramRequest
from instep.check.job import CheckJob
from instep.check.launch.crashes import Crash
from instep.check.launch.early_start import EarlyStart
from instep.check.launch.session import Session, naming_a_full_disk
from instep.check.launch.status import Progress
from instep.check.sandbox.plan import Method
from instep.check.sandbox.saved_files import SavedFiles
from instep.report import Report
from instep.report.ignores import Ignores

_MOST_JOBS = 4  # a sweep or a loop of restarts would otherwise take hours
_MOST_OTHER_STEPS = 12  # that are tried and do not train, as a finished job does not when it is started again
_MOST_RANKS_UNASKED = 8  # one node's, for a script that fails on fewer than its command starts
_NOT_FOR_WANT_OF_RANKS = re.compile(r"(ModuleNotFound|Import|FileNotFound|Syntax|Name|Attribute|OS|Memory)Error")


def run(
    words: Sequence[str], job: CheckJob, ignores: Ignores, progress: Progress, may_add_ranks: bool = True
) -> Report:
    """`job` gives the check's own settings. Its program is each step's in turn."""
    methods: list[Method] = []
    copies_mapped_files = False
    while True:
        with ExitStack() as cleanup, naming_a_full_disk():
            early = cleanup.enter_context(EarlyStart(job.allow_network))
            execution = cleanup.enter_context(Execution(words, job, methods, copies_mapped_files))
            check = _CommandCheck(execution, job, ignores, progress, early, methods, may_add_ranks)
            check.follow()
            box, output = execution.box, execution.output
            if not check.jobs and not copies_mapped_files and box.must_copy_mapped_files(output):
                copies_mapped_files = True
            elif not check.jobs and not methods and (better := box.better_methods(output)):
                methods = better
            else:
                return check.report()


class _CommandCheck:
    def __init__(
        self,
        execution: Execution,
        job: CheckJob,
        ignores: Ignores,
        progress: Progress,
        early: EarlyStart | None,
        methods: list[Method],
        may_add_ranks: bool,
    ) -> None:
        self._execution, self._job, self._ignores, self._progress = execution, job, ignores, progress
        self._early, self._methods, self._may_add_ranks = early, methods, may_add_ranks
        self.jobs: list[Checked] = []  # those that train, and those that failed before it could be seen
        self._others: dict[int, Checked] = {}  # steps that were tried and did not train, by when they began
        self._gap: str | None = None
        self._is_over = False

    def follow(self) -> None:
        self._progress("running the command")
        for request, files, answer in self._execution.stops():
            goes_on = self._decide(request, files)
            if self._is_over or self._gap:
                return
            answer(goes_on)

    def _decide(self, request: ProgramRequest, files: SavedFiles) -> bool:
        """Whether the step is to run as it is."""
        step, execution = request.step, self._execution
        if any(each.includes(step) for each in self.jobs):
            return False
        if not step.program:
            if request.reason == "trains":
                self._gap = "the command trains in code that it gives to Python directly; put that code in a file"
            return True
        if tried := self._others.get(step.began):
            may_be_a_job = request.reason == "trains" or (request.reason == "crashed" and tried.failure)
            if may_be_a_job and not execution.has_job:
                self._add(tried, ends=True)
            return not execution.has_job
        if len(self.jobs) == _MOST_JOBS or len(self._others) == _MOST_OTHER_STEPS:
            done = len(self.jobs) + len(self._others)
            self._gap = (
                f"the command goes on to {step.name} after {done} runs of a model; check the later ones separately"
            )
            return False
        is_last = request.reason == "launches" and execution.is_all_that_is_left(request.pid)
        checked = self._check(step, files, is_last)
        # A step for one process may have failed only because two ran it.
        may_be_sound = request.reason == "may train" and not (checked.has_group or execution.has_job)
        if checked.trains or is_last or (checked.failure and not may_be_sound):
            self._add(checked, ends=is_last or bool(checked.failure))
        else:
            self._others[step.began] = checked
            if not execution.has_job:  # the job may need all that it writes, so it runs in full
                self._progress(f"running {step.name}")
                return True
        if not self._is_over:
            execution.take_over_from(checked.files)
        return False

    def _add(self, checked: Checked, ends: bool) -> None:
        self._others.pop(checked.step.began, None)
        self.jobs.append(checked)
        self._is_over = ends

    def _check(self, step: Program, files: SavedFiles, is_last: bool) -> Checked:
        environment = {
            name: value for name, value in step.environment.items() if name not in (requests.STEP, "BASH_ENV")
        }
        job = replace(
            self._job,
            program=step.program,
            module=step.module,
            arguments=step.arguments,
            environment=environment,
            folder=step.folder,
            files=files,
            save_in=None if is_last else self._execution.new_folder(),
        )
        self._execution.box.keep_downloads(environment)
        checked = self._examine(step, job)
        asked = min(step.launcher.processes if step.launcher else 0, _MOST_RANKS_UNASKED)
        if self._may_add_ranks and asked > job.nproc and checked.may_need_more_ranks:
            again = self._examine(step, replace(job, nproc=asked))
            return replace(again, failed_on=job.nproc) if again.trains else checked
        return checked

    def _examine(self, step: Program, job: CheckJob) -> Checked:
        session = Session(job, driver.probes(), self._progress, self._early)
        session.methods, self._early = self._methods, None
        report = driver.examine(session, self._ignores)
        first = session.first
        is_early = first.ending == "crashed" and not first.run.everywhere(events.Forward)
        cause = Crash(None, report.traceback, 1, is_simulated=first.is_simulated, was_refused=first.was_refused).cause
        has_other_cause = cause or _NOT_FOR_WANT_OF_RANKS.search(report.traceback.rpartition("\n")[2])
        return Checked(
            step=step,
            report=report,
            nproc=job.nproc,
            trains=bool(first.steps or first.run.everywhere(events.Backward)),
            has_group=bool(first.run.everywhere(events.Joined)),
            failure=first.ending not in ("finished", "stopped"),
            was_stopped=first.ending == "stopped",
            may_need_more_ranks=is_early and not has_other_cause,
            files=first.files,
        )

    def report(self) -> Report:
        execution = self._execution
        report, gap = Report(command="check"), self._gap or execution.problem
        if not self.jobs:
            crash = Crash(None, execution.output, execution.status or 0, is_simulated=True)
            failure = self._has_failed and f"before it started a training job, {crash.sentence('the command')}"
            gap = gap or execution.box.shortage(crash.traceback) or failure or "the command starts no training job"
            report.traceback = crash.shown
        return reports.merged(report, self.jobs, list(self._remarks()), gap, self._job.skip)

    @property
    def _has_failed(self) -> bool:
        return bool(self._execution.status) and not self._is_over

    def _remarks(self) -> Iterator[str]:
        execution, box, place = self._execution, self._execution.box, self._execution.surroundings.failed_at
        yield from dict.fromkeys(map(reports.of_other_step, self._others.values()))
        if box.has_kept_a_signal():
            yield "the command's signals to processes that it had not started were not sent"
        if execution.has_job:
            if self._has_failed or place:
                yield reports.of_a_later_failure(place, execution.status)
        elif self._has_failed or any(each.failure for each in self.jobs):  # an earlier step may be why
            yield from [f"a step of the command failed at {place}"] if place else []
            yield from (f"under {box.method}, the command could not {each}" for each in box.refused()[-1:])
            yield from filter(None, [box.advice(execution.output, "a step of the command")])
