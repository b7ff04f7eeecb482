"""One report for a command, from those of its jobs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from instep.check import driver
from instep.check.answer import Answer
from instep.check.command.requests import Program
from instep.check.launch import environments
from instep.check.sandbox.saved_files import SavedFiles
from instep.report import Kind, Report, phrases

_RANKS = ("RANK", "LOCAL_RANK", "NODE_RANK")


@dataclass(frozen=True, kw_only=True)
class Checked:
    """A step of the command that was checked as a script."""

    step: Program
    report: Report
    nproc: int
    trains: bool = True
    has_group: bool = True
    failure: bool = False  # its first launch crashed, hung or ran out of time
    was_stopped: bool = False
    may_need_more_ranks: bool = False
    failed_on: int | None = None  # fewer ranks, with which it was tried first
    files: SavedFiles | None = None  # those that it left
    ended: int = field(default_factory=time.time_ns)

    def includes(self, other: Program) -> bool:
        """Whether a step is this one, or another rank or node of it that the command started meanwhile."""
        own = self.step
        is_alike = _words(own) == _words(other) and other.began < self.ended
        is_elsewhere = any(own.environment.get(name) != other.environment.get(name) for name in _RANKS)
        return own.began == other.began or (
            is_alike and (is_elsewhere or bool(own.launcher and own.launcher.nodes > 1))
        )


def _words(step: Program) -> list[str]:
    return [step.folder, step.program, *environments.arguments_for(0, step.arguments)]


def of_other_step(checked: Checked) -> str:
    seen = "did not train in the part of it that was run" if checked.was_stopped else "does not train"
    return f"{checked.step.name} {seen}, so it was not checked"


def of_a_later_failure(place: str | None, status: int | None) -> str:
    where = f" at {place}" if place else ""
    ending = f"; the command exited with status {status}, and nothing after that was checked" if status else ""
    return f"a step after the job failed{where}, perhaps because the job was shortened or the network was off{ending}"


def merged(
    report: Report, jobs: Sequence[Checked], remarks: Sequence[str], gap: str | None, skip: frozenset[Kind]
) -> Report:
    """A question passes only if it passed, or did not apply, for every job."""
    answers = {kind: _answer(kind, jobs) for kind in (*driver.GUARDED, *driver.QUESTIONS)}
    for answer in answers.values():
        answer.gaps += [gap] if gap else []
    for job in jobs:
        report.findings += [each for each in job.report.findings if each not in report.findings]
        report.remarks += [_of_job(job), *(each for each in job.report.remarks if each not in report.remarks)]
        report.traceback = report.traceback or job.report.traceback
        report.seen = report.seen or job.report.seen
        report.subject = report.subject or job.step.name
    report.remarks += remarks
    return driver.conclude(report, answers, skip)


def _answer(kind: Kind, jobs: Sequence[Checked]) -> Answer:
    answer = Answer()
    examined, reasons = [], []
    for job in jobs:
        label = f"{job.step.name}: " if len(jobs) > 1 else ""
        gaps = [each.reason for each in job.report.not_checked if each.kind == kind and not each.waived]
        answer.gaps += [label + _on_other_ranks(job) + each for each in gaps]
        if reason := job.report.not_applicable.get(kind):
            reasons.append(reason)
        else:  # a warning takes the place of the evidence
            examined.append(label + job.report.examined.get(kind, "see its findings"))
    answer.examined = "; ".join(examined)
    answer.not_applicable = "" if examined else next(iter(reasons), "")
    return answer


def _on_other_ranks(job: Checked) -> str:
    asked = job.step.launcher.processes if job.step.launcher else 0
    if not job.may_need_more_ranks or asked in (0, job.nproc):
        return ""
    return f"on {phrases.count(job.nproc, 'rank')} in place of the command's {asked}, which may be the cause, "


def _of_job(job: Checked) -> str:
    launcher, ranks = job.step.launcher, phrases.count(job.nproc, "rank")
    if not launcher:
        return f"the command runs {job.step.name}" + (f"; it was checked on {ranks}" if job.has_group else "")
    count = f" as {launcher.processes:,} process{'es' * (launcher.processes > 1)}" if launcher.processes else ""
    nodes = f" on {launcher.nodes:,} nodes" if launcher.nodes > 1 else ""
    starts = f"{launcher.name} starts {job.step.name}{count}{nodes}"
    if job.trains and not job.has_group:
        alone = ", so each would train by itself" if launcher.processes > 1 else ""
        return f"{starts}; it forms no process group{alone}, and it was checked as one process"
    why = f", as it failed on {job.failed_on}" if job.failed_on else ""
    given = job.step.environment
    sizes = {name: size for name, size in environments.parallelism(given, job.nproc).items() if size != given.get(name)}
    changed = "".join(f", {name.removeprefix('PARALLELISM_CONFIG_').lower()}={size}" for name, size in sizes.items())
    return f"{starts}; it was checked on {ranks} of one node{why}{changed}, with the launcher's other settings"
