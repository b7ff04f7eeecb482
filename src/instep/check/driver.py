"""A whole check: a first launch under the guard, and then each question."""

import importlib
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from instep.check import advice, events
from instep.check.answer import ONE_PROCESS, Answer, evidence
from instep.check.hang import question as hang
from instep.check.job import CheckJob
from instep.check.launch import baseline
from instep.check.launch.session import Session
from instep.check.launch.status import Progress
from instep.check.launch.supervisor import Launch
from instep.check.shorten import limits
from instep.report import SEVERITIES, Finding, Kind, NotChecked, Report
from instep.report.ignores import Ignores

GUARDED: tuple[Kind, ...] = ("hang", "drift")
# Causes come before their effects. Each module has `answer(session)`. It may have `PROBES`, the name of a module that
# every launch installs, and `plugins(session)`, which the first launch installs unless the question is skipped.
QUESTIONS: dict[Kind, str] = {
    "unrepeatable": "instep.check.unrepeatable.question",
    "data": "instep.check.data.question",
    "rng": "instep.check.rng.question",
    "scaling": "instep.check.scaling.question",
    "resume": "instep.check.resume.question",
}
_ASKS = {
    "unrepeatable": "do two runs match?",
    "data": "are samples split correctly?",
    "rng": "are random numbers independent?",
    "scaling": "do N ranks match one process?",
    "resume": "does a resumed run match?",
}
_INDEPENDENT = {"scaling", "resume"}  # these read no other question's findings
_QUICK_SECONDS = 3.0  # this chooses only whether launches run side by side, and so changes no verdict


def run(job: CheckJob, ignores: Ignores, progress: Progress = lambda text: None) -> Report:
    return examine(Session(job, probes(), progress), ignores)


def examine(session: Session, ignores: Ignores) -> Report:
    job = session.job
    with session:
        asked = {kind: importlib.import_module(name) for kind, name in QUESTIONS.items() if kind not in job.skip}

        def plugins() -> dict[str, dict[str, Any]]:
            wanted = [question.plugins(session) for question in asked.values() if hasattr(question, "plugins")]
            return {name: settings for each in wanted for name, settings in each.items()}

        session.status.begin(f"[1/{len(asked) + 1}] hang, drift (do the ranks stay in sync?)")
        session.warm_up(plugins())
        session.first, failure = baseline.run(session, plugins)
        answers = {kind: _guards_answer(kind, session.first) for kind in GUARDED}
        is_in_step = "hang" in session.first.guard.passed
        _note(session, session.first.guard.findings, ignores)
        if is_in_step and "hang" not in job.skip:
            lengths = _answer(hang.answer, session)
            answers["hang"].gaps += lengths.gaps
            _note(session, lengths.findings, ignores)
        answers |= _ask(asked, session, ignores)
        report = session.report
        report.remarks = [*session.scale_down.remarks(session.first), *_remarks(session)]
        if (last := failure.launch if failure else session.first).ending == "crashed":
            report.traceback = last.crash.shown
        gaps = [gap for kind, answer in answers.items() if kind not in job.skip for gap in answer.gaps]
        later = (text for problem, text in session.tracebacks.items() if any(problem in gap for gap in gaps))
        report.traceback = report.traceback or next(later, "")
        if reason := session.scale_down.doubt(last) or (failure and failure.reason):
            for answer in answers.values():
                answer.gaps.insert(0, reason)
    return conclude(report, answers, job.skip)


def probes() -> list[str]:
    """A later question's are installed first, so they see the script's calls before an earlier one's alter them."""
    questions = map(importlib.import_module, reversed(QUESTIONS.values()))
    return [each.PROBES for each in questions if hasattr(each, "PROBES")]


def conclude(report: Report, answers: dict[Kind, Answer], skipped: frozenset[Kind]) -> Report:
    """Each question ends in one way, except that a warning does not hide a gap. Only this writes `passed`."""
    report.findings = [finding for finding in report.findings if finding.kind not in skipped]
    # A source comes before what it may cause: nondeterminism before all else, and a wrong gradient before drift.
    order = {"unrepeatable": -1, "drift": int(any(finding.kind == "scaling" for finding in report.errors))}
    report.findings.sort(key=lambda each: (SEVERITIES.index(each.severity), order.get(each.kind, 0)))
    for kind, answer in answers.items():
        report.remarks += answer.remarks
        report.seen += answer.seen
        severities = {finding.severity for finding in report.findings if finding.kind == kind}
        if kind in skipped or "error" in severities:
            continue
        if answer.not_applicable and not answer.gaps:
            report.not_applicable[kind] = answer.not_applicable
        elif answer.gaps or not answer.examined:
            report.not_checked.append(NotChecked(kind, next(iter(answer.gaps), "there was nothing to examine")))
        elif "warning" not in severities:
            report.passed.append(kind)
            report.examined[kind] = answer.examined
    report.not_checked += [NotChecked(kind, "as asked", True) for kind in (*GUARDED, *QUESTIONS) if kind in skipped]
    return report


def _ask(asked: dict[Kind, Any], session: Session, ignores: Ignores) -> dict[Kind, Answer]:
    """A quick launch spends half its time waiting, so several go side by side."""
    has_room = (
        session.job.sandbox and session.first.seconds < _QUICK_SECONDS and session.limits.head >= limits.LIGHT.head
    )
    answers = {}
    with ThreadPoolExecutor(len(_INDEPENDENT)) as pool:
        try:
            apart = [kind for kind in asked if has_room and kind in _INDEPENDENT]
            begun = {kind: pool.submit(_answer, asked[kind].answer, session) for kind in apart}
            for number, (kind, question) in enumerate(asked.items(), 2):
                if not session.first.problem:
                    session.status.begin(f"[{number}/{len(asked) + 1}] {kind} ({_ASKS[kind]})")
                answers[kind] = begun[kind].result() if kind in begun else _answer(question.answer, session)
                _note(session, answers[kind].findings, ignores)
        finally:
            session.abandoned.set()
    return answers


def _answer(question: Callable[[Session], Answer], session: Session) -> Answer:
    launch = session.first
    if launch.problem:
        return Answer(gaps=[launch.problem])
    if not launch.run.everywhere(events.Backward) and not launch.steps:
        return Answer(gaps=["the script ended without training"])
    try:
        return question(session)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return Answer(gaps=[f"instep failed in {frame.name}, line {frame.lineno}: {error!r}"])


def _guards_answer(kind: Kind, launch: Launch) -> Answer:
    if launch.problem:
        return Answer(gaps=[launch.problem])
    guard = launch.guard
    remarks = guard.remarks if kind == GUARDED[0] else []
    if launch.world == 1 or not launch.run.everywhere(events.Joined):
        return Answer(not_applicable=ONE_PROCESS)
    gaps = [each.reason for each in guard.not_checked if each.kind == kind]
    watched = evidence(rank=launch.world, step=launch.steps) or evidence(rank=launch.world)
    # The guard does not list a kind as passed where it found an error, which the user may then accept.
    was_watched = kind in guard.passed or any(each.kind == kind for each in guard.findings)
    examined = guard.examined.get(kind) or watched if was_watched else ""
    return Answer(examined=examined, gaps=gaps, not_applicable=guard.not_applicable.get(kind, ""), remarks=remarks)


def _note(session: Session, findings: list[Finding], ignores: Ignores) -> None:
    """Later questions read the findings so far."""
    advice.adapt(findings, advice.frameworks_of(session.first.run))
    for finding in findings:
        ignores.accept(finding)
    session.report.findings += findings


def _remarks(session: Session) -> list[str]:
    launch = session.first
    why = session.why_not_on_gpus
    unused = [f"the GPUs were not used, since {why}; --device cuda uses them"] if why else []
    if launch.ending == "crashed":
        return [*unused, *launch.remarks]
    said = launch.run.everywhere(events.Remark)
    substituted = dict.fromkeys(each.text for each in said if each.topic == "substituted")
    shortened = dict.fromkeys(each.text for each in said if each.topic in ("shortened", "cut", "stopped"))
    groups = {"substituted": substituted, "to save time": shortened, "time limits": dict.fromkeys(session.time_limits)}
    return [*(f"{title}: {'; '.join(texts)}" for title, texts in groups.items() if texts), *unused, *launch.remarks]
