"""A whole check: run A under the guard, and then each question in turn."""

import importlib
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from instep.checker import crashes, first, limits, uneven
from instep.checker.job import Job
from instep.checker.launch import Launch
from instep.checker.session import Progress, Session
from instep.findings import Kind, NotChecked, Report
from instep.findings.ignores import Ignores
from instep.records import check

GUARDED: tuple[Kind, ...] = ("hang", "drift")
# Causes come before their effects. Each module has `answer(session)`, and may have `plugins(session)`.
QUESTIONS: dict[Kind, str] = {
    "unrepeatable": "instep.checker.unrepeatable",
    "data": "instep.checker.data",
    "rng": "instep.checker.rng",
    "scaling": "instep.checker.scaling",
}
_INDEPENDENT = {"scaling"}  # these read no other question's findings
_QUICK_SECONDS = 3.0


def run(job: Job, ignores: Ignores, progress: Progress = lambda text: None) -> Report:
    with Session(job, progress) as session:
        asked = {kind: importlib.import_module(name) for kind, name in QUESTIONS.items() if kind not in job.skip}

        def plugins() -> dict[str, dict[str, Any]]:
            wanted = [question.plugins(session) for question in asked.values() if hasattr(question, "plugins")]
            return {name: settings for each in wanted for name, settings in each.items()}

        session.warm_up(plugins())
        session.first = first.run(session, plugins)
        report = session.report
        _add(report, _guard_answers(session.first), ignores)
        if "hang" in report.passed and "hang" not in job.skip:
            _add(report, _answer("hang", uneven, session), ignores)
        _ask(asked, session, ignores)
        if session.first.ending == "crashed":
            report.traceback = crashes.traceback_in(session.first.output(session.first.failed))
        report.remarks = [*_remarks(session), *report.remarks]
    return _settled(report, job)


def _ask(asked: dict[Kind, Any], session: Session, ignores: Ignores) -> None:
    """A quick launch spends half its time waiting, so two of them go side by side."""
    has_room = (
        session.job.sandbox and session.first.seconds < _QUICK_SECONDS and session.limits.head >= limits.LIGHT.head
    )
    with ThreadPoolExecutor(1) as pool:
        try:
            apart = [kind for kind in asked if has_room and kind in _INDEPENDENT]
            begun = {kind: pool.submit(_answer, kind, asked[kind], session) for kind in apart}
            for kind, question in asked.items():
                session.speaker = None if kind in begun else threading.current_thread()
                _add(
                    session.report, begun[kind].result() if kind in begun else _answer(kind, question, session), ignores
                )
        finally:
            session.abandoned.set()


def _answer(kind: Kind, question: Any, session: Session) -> Report:
    launch = session.first
    if launch.problem:
        return Report(not_checked=[NotChecked(kind, launch.problem)])
    if not launch.run.everywhere(check.Backward) and not launch.steps:
        return Report(not_checked=[NotChecked(kind, "the script ended without training")])
    try:
        return question.answer(session)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return Report(not_checked=[NotChecked(kind, f"instep failed in {frame.name}, line {frame.lineno}: {error!r}")])


def _guard_answers(launch: Launch) -> Report:
    answers = launch.guard
    if launch.problem:
        unanswered = [NotChecked(kind, launch.problem) for kind in GUARDED]
        return Report(findings=answers.findings, not_checked=unanswered)
    if not launch.run.everywhere(check.Joined):
        alone = "the script formed no process group, so it was checked as one process, where nothing can hang or drift"
        return Report(remarks=[alone])
    is_sharded = {each.sharded for each in launch.run.everywhere(check.Model)} == {True}
    if is_sharded and launch.steps and [each.kind for each in answers.not_checked] == ["drift"]:
        sharded = "each rank holds its own shard of the weights, so there are no replicas that could drift"
        return Report(findings=answers.findings, passed=answers.passed, remarks=[sharded])
    return answers


def _add(report: Report, answer: Report, ignores: Ignores) -> None:
    for finding in answer.findings:
        ignores.accept(finding)
    report.findings += answer.findings
    report.passed += answer.passed
    report.not_checked += answer.not_checked
    report.remarks += answer.remarks
    report.seen += answer.seen


def _remarks(session: Session) -> list[str]:
    launch = session.first
    if launch.ending == "crashed":
        return launch.remarks
    said = launch.run.everywhere(check.Remark)
    substituted = dict.fromkeys(each.text for each in said if each.topic == "substituted")
    shortened = dict.fromkeys(each.text for each in said if each.topic != "substituted")
    groups = {"substituted": substituted, "to save time": shortened}
    return [*(f"{title}: {'; '.join(texts)}" for title, texts in groups.items() if texts), *launch.remarks]


def _settled(report: Report, job: Job) -> Report:
    """Each question ends in one way."""
    report.findings = [finding for finding in report.findings if finding.kind not in job.skip]
    failed = {finding.kind for finding in report.errors}
    open_ones = {each.kind: each for each in report.not_checked if each.kind not in failed | job.skip}
    skipped = [NotChecked(kind, "as asked", waived=True) for kind in (*GUARDED, *QUESTIONS) if kind in job.skip]
    report.not_checked = [*open_ones.values(), *skipped]
    report.passed = [kind for kind in dict.fromkeys(report.passed) if kind not in {*failed, *open_ones, *job.skip}]
    report.findings.sort(key=lambda finding: finding.severity != "error")
    return report
