"""The `resume` question. It costs no launch where nothing is saved, and one short one where nothing is loaded."""

import shlex
from typing import Any, TypeGuard

from instep.check import advice
from instep.check import events as check_events
from instep.check.answer import Answer
from instep.check.launch.session import Session
from instep.check.resume import checkpoints, continuation, events
from instep.check.resume.analysis import signs
from instep.check.resume.analysis.conditions import Program
from instep.check.resume.analysis.records import TrainingRecord, read_files
from instep.check.resume.checkpoints import Checkpoint
from instep.check.resume.early_saves import EarlySaves
from instep.check.resume.examination import Examination, LongerEpochs, StartsAfresh, chosen
from instep.check.resume.launches import PLUGIN, Attempt, ResumeLaunches
from instep.check.resume.plans import Plan, Planner
from instep.report import Finding, phrases
from instep.report.places import line

_SAVES_BY_DEFAULT = {"trainer", "lightning"}
_SAVE_SOONER = "give it arguments that make it save every few steps"
_TIMESTAMP_NANOSECONDS = 20_000_000  # a file's time may lag behind the clock by so much


def plugins(session: Session) -> dict[str, dict[str, Any]]:
    return {PLUGIN: {}}


def answer(session: Session) -> Answer:
    return _Question(session).answer()


class _Question:
    def __init__(self, session: Session) -> None:
        self._session, self._is_asked = session, session.job.resume_with is not None
        self._first = TrainingRecord(
            {}, [each for file in read_files(session.first.directory).values() for each in file]
        )
        began = self._first.of(events.Began)
        since = min((each.nanoseconds for each in began), default=0) - _TIMESTAMP_NANOSECONDS
        written = (
            path for path, time in session.first.written.items() if time > since and not path.startswith("/dev/")
        )
        self._saved = frozenset(written if self._first.of(events.Serialized) else ())
        self._files = {path for each in began for path in each.sources}
        self._source = signs.read_sources(self._files)
        self._signals = list(dict.fromkeys(number for each in began for number in each.signals))

    def answer(self) -> Answer:
        session = self._session
        has_trainer = bool(_SAVES_BY_DEFAULT & {*advice.frameworks_of(session.first.run)})
        may_resume = signs.may_load(self._source) and (self._saved or has_trainer or signs.may_save(self._source))
        if not (self._is_asked or may_resume or self._saved):
            return Answer(not_applicable="the script saved no checkpoint")
        self._planner = Planner(session.first, session.limits)
        plan = self._planner.usual()
        try:
            if not (self._is_asked or may_resume):
                self._try_placeholders(plan)
            if not session.first.steps:
                return Answer(gaps=["no optimizer step was seen, so no checkpoint can be matched to one"])
            try:
                return self._examine(plan)
            except LongerEpochs:
                return self._examine(plan.changed(lengths={}))
        except StartsAfresh as outcome:
            return Answer(not_applicable=f"the script saves, but {outcome}{self._suggestion()}")

    def _try_placeholders(self, plan: Plan) -> bool:
        """Whether it reads what it saved. A library may do that with no sign in the script's own source."""
        files = checkpoints.placeholders(self._saved, self._session.directory / "placeholders")
        attempt = ResumeLaunches(self._session, plan).run("running again", Checkpoint(0, files, {}, self._saved), 1)
        if not attempt.has_read and not attempt.launch.problem:
            raise StartsAfresh("when run again, it starts from scratch")
        return attempt.has_read

    def _suggestion(self) -> str:
        guess = signs.suggested_arguments(self._first.of(events.Option))
        if guess:
            return f"; {guess.split()[0]} seems to resume it (a guess), so try --resume-with={shlex.quote(guess)}"
        return "; if an argument resumes it, give that to --resume-with" if signs.may_load(self._source) else ""

    def _examine(self, plan: Plan) -> Answer:
        launcher, unbroken = self._saving_run(plan)
        if unbroken.launch.problem:
            place = unbroken.launch.crash.place if unbroken.launch.ending == "crashed" else ""
            return self._without_checkpoint(f"when it was made to save early, {unbroken.launch.problem}{place}", True)
        outcome = self._outcome(launcher, unbroken) if chosen(unbroken, unbroken.training) else None
        if outcome and _has_resumed(outcome):
            return outcome
        program = Program(self._files)
        early = EarlySaves(program, self._signals, launcher, unbroken)
        if outcome is None or self._is_asked or program.looks:
            for saving, how in early.saving_runs():
                if _has_resumed(other := self._outcome(*saving)):
                    other.remarks.append(f"to get a checkpoint to resume from, {how}")
                    return other
                outcome = outcome or other
        if isinstance(outcome, Answer):
            return outcome
        steps = phrases.count(len(unbroken.training), "step")
        reached = early.reached.union(*(each.stack for each in self._first.of(events.Serialized)))
        if (save := program.unreached_save(reached)) and early.looks_for_a_checkpoint:
            reason = f"it looks for a checkpoint, but the save at {line(save)} was not reached within {steps}"
            return Answer(gaps=[f"{reason}; {_SAVE_SOONER}"])
        if outcome:
            raise outcome
        return self._without_checkpoint(f"it saved no checkpoint within {steps}, with its intervals shortened", False)

    def _outcome(self, launcher: ResumeLaunches, unbroken: Attempt) -> Answer | StartsAfresh:
        try:
            return self._resumed(launcher, unbroken)
        except StartsAfresh as outcome:
            return outcome

    def _resumed(self, launcher: ResumeLaunches, unbroken: Attempt) -> Answer:
        answer = Examination(launcher, unbroken).answer()
        plan = launcher.plan
        was_cut = plan.resumable.cuts_epochs or "cut" in {
            each.topic for each in unbroken.launch.run.everywhere(check_events.Remark)
        }
        return (
            self._confirmed(answer, plan) if was_cut and any(map(_may_come_from_cutting, answer.findings)) else answer
        )

    def _saving_run(self, plan: Plan) -> tuple[ResumeLaunches, Attempt]:
        """An unbroken run that has saved, under the mildest shortening that makes it."""
        planner, launcher = self._planner, ResumeLaunches(self._session, plan)
        unbroken = launcher.unbroken()
        is_upset = unbroken.launch.problem or not len(unbroken.training)
        if plan.resumable.lengths and (is_upset or planner.knows_real_length(unbroken.training)):
            return self._saving_run(plan.changed(lengths={}))
        epoch = max([0, *unbroken.training.epoch_starts[1:2], *(each.step for each in unbroken.checkpoints[:1])])
        if not is_upset and plan.epoch < epoch and plan.epoch == planner.usual().epoch and not plan.is_minimal:
            return self._saving_run(Plan(plan.limits, epoch))  # its epochs are a little longer than was planned
        if is_upset or chosen(unbroken, unbroken.training):
            return launcher, unbroken
        bolder = planner.bolder(plan)
        plans = (
            [bolder]
            if signs.reads_clock(self._source) or bolder.resumable.intervals != plan.resumable.intervals
            else []
        )
        plans += (
            [planner.with_cut_epochs(plan)]
            if len(unbroken.training.epoch_starts) < 2 and not unbroken.training.has_finished
            else []
        )
        for each in plans:
            attempt = (other := ResumeLaunches(self._session, each)).unbroken()
            if not attempt.launch.problem and chosen(attempt, attempt.training):
                return other, attempt
        return launcher, unbroken

    def _without_checkpoint(self, reason: str, has_failed: bool) -> Answer:
        has_read = False
        if not self._is_asked and self._saved:
            has_read = self._try_placeholders(self._planner.usual().changed(lengths={}, intervals={}))
        saves_while_training = any(each.backwards < self._backwards() for each in self._first.of(events.Serialized))
        if self._is_asked or has_failed or (self._saved and saves_while_training):
            return Answer(gaps=[f"{reason}; {_SAVE_SOONER}"])
        if not self._saved:
            return Answer(not_applicable=f"{reason}, and was not seen to resume from one{self._suggestion()}")
        if has_read and Program(self._files).restores_progress:
            reason = f"it reads its own checkpoint, but saves only when training has ended; {_SAVE_SOONER}"
            return continuation.answer(self._session) or Answer(gaps=[reason])
        return Answer(not_applicable="the script saves only when its training has ended")

    def _backwards(self) -> int:
        return min(len(rank.of(check_events.Backward)) for rank in self._session.first.ranks)

    def _confirmed(self, answer: Answer, plan: Plan) -> Answer:
        """A script that counts samples or steps to find its place is misled by batches or epochs that were cut."""
        whole, batches = self._planner.uncut(plan)
        reason = self._session.why_not_in_full(batches, self._session.first) if plan.resumable.cuts_epochs else None
        if not reason:
            unbroken = (launcher := ResumeLaunches(self._session, whole)).unbroken()
            if not unbroken.launch.problem and chosen(unbroken, unbroken.training):
                return Examination(launcher, unbroken).answer()
            reason = unbroken.launch.problem or "it then saved no checkpoint in time"
        doubted = [each for each in answer.findings if _may_come_from_cutting(each)]
        gap = f"{doubted[0].message}, but that was seen in a shortened job; it was not run in full, since {reason}"
        return Answer(findings=[each for each in answer.findings if each not in doubted], gaps=[gap])


def _has_resumed(outcome: Answer | StartsAfresh) -> TypeGuard[Answer]:
    """If not, what was saved may have been a best model, and the checkpoint is still to come."""
    return isinstance(outcome, Answer) and all(each.slug != "checkpoint-not-read" for each in outcome.findings)


def _may_come_from_cutting(found: Finding) -> bool:
    return found.slug in ("batches-replayed", "batches-skipped", "position-lost", "epoch-restarted", "schedule-lost")
