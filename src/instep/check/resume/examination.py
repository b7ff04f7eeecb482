"""Resumes a job from the checkpoints of one unbroken run: at several points, from a broken save, on fewer ranks."""

import os
from dataclasses import dataclass, replace
from itertools import pairwise

from instep.check.analysis.blame import locations
from instep.check.answer import Answer, evidence
from instep.check.resume import checkpoints, events
from instep.check.resume.analysis import batches, pairs, saves, state
from instep.check.resume.analysis.pairs import Pair
from instep.check.resume.analysis.records import TrainingRecord
from instep.check.resume.checkpoints import Checkpoint
from instep.check.resume.comparison import ResumeComparison
from instep.check.resume.launches import Attempt, ResumeLaunches
from instep.instrument.topology import ModelLayout
from instep.report import Finding, phrases
from instep.report.catalogue import finding
from instep.report.places import Place

_FEWEST_STEPS = 2  # after a checkpoint; the second is the first that runs on what the optimizer made of its state
_RANKS_THAT_REORDER = 3  # a sum of two terms has one order


class StartsAfresh(Exception):
    """The same command does not resume. The message says what it does."""


class LongerEpochs(Exception):
    """A resumed launch has a dataset of another size, which was not made smaller."""


@dataclass
class _Resumed:
    attempt: Attempt
    pair: Pair


class Examination:
    def __init__(self, launcher: ResumeLaunches, unbroken: Attempt) -> None:
        self._launcher, self._unbroken = launcher, unbroken
        self._answer = Answer()
        self._points: list[str] = []
        self._steps = 0
        self._clean: list[_Resumed] = []  # that went on as the unbroken run did
        self._resumed_from: list[Checkpoint] = []
        self._read: set[str] = set()

    def answer(self) -> Answer:
        answer, is_minimal = self._answer, self._launcher.plan.is_minimal
        for checkpoint in chosen(self._unbroken, self._unbroken.training)[: 1 if is_minimal else None]:
            if not self._has_ended:
                self._resume(self._unbroken, self._unbroken.training, checkpoint)
        if self._clean and not self._has_ended and not is_minimal:
            self._resume_again(self._clean[0])
        if not self._has_ended and not is_minimal:
            self._interrupt_a_save()
            self._change_ranks()
        answer.findings += self._order_of_sums()
        world = self._unbroken.launch.world
        if counts := evidence(rank=world, step=self._steps):
            answer.examined = f"{counts}, resumed {', '.join(dict.fromkeys(self._points))}"
        answer.remarks = list(dict.fromkeys(answer.remarks))
        return answer

    @property
    def _has_ended(self) -> bool:
        return bool(self._answer.gaps) or self._has_errors

    @property
    def _has_errors(self) -> bool:
        return any(each.severity == "error" for each in self._answer.findings)

    def _add(self, *findings: Finding) -> None:
        known = {(each.slug, each.severity) for each in self._answer.findings}
        self._answer.findings += [each for each in findings if (each.slug, each.severity) not in known]

    def _resume(self, unbroken: Attempt, training: TrainingRecord, checkpoint: Checkpoint) -> None:
        saved_at = training.first + checkpoint.step
        resumed = self._launcher.resume(checkpoint, keeps_checkpoints=not self._clean)
        pair = Pair.align(training, resumed.training, saved_at) if len(resumed.training) else None
        self._read |= {each.path for each in resumed.training.of(events.Read)}
        if pair is None and resumed.launch.ending == "finished" and self._points:
            self._resume_an_epoch_earlier(unbroken, training, checkpoint)
            if self._has_errors:
                return
        if not self._has_resumed(resumed, pair, saved_at) or pair is None:
            return
        if self._launcher.plan.resumable.lengths and _longest_epoch(resumed) > _longest_epoch(self._unbroken):
            raise LongerEpochs
        if older := saves.older_checkpoint(pair, saved_at, checkpoint.changed):
            return self._add(older)
        outcome = ResumeComparison(self._launcher, unbroken, resumed, pair).judge()
        self._add(*outcome.findings)
        self._answer.gaps += outcome.gaps
        self._answer.remarks += outcome.remarks
        self._steps += len(pair)
        self._resumed_from.append(checkpoint)
        self._points.append(_point(pair))
        if not outcome.has_faults:
            self._clean.append(_Resumed(resumed, pair))

    def _resume_an_epoch_earlier(self, unbroken: Attempt, training: TrainingRecord, checkpoint: Checkpoint) -> None:
        """A script that leaves out the last epoch takes no step. With one more to go, its steps show the cause."""
        ends = [each for each in _usable(unbroken, training) if each.step in training.epoch_starts]
        if checkpoint in ends[1:]:
            self._resume(unbroken, training, ends[0])

    def _has_resumed(self, resumed: Attempt, pair: Pair | None, saved_at: int) -> bool:
        """If not, the answer says why."""
        launch, has_trained_weights = resumed.launch, pair is not None and pair.has_trained_weights
        has_loaded = resumed.has_read and _has_loaded(resumed.training, pair)
        if not has_trained_weights and (existing := self._existing_checkpoint(resumed)):
            reason = f"it resumed from {saves.shown(existing)}, which was there before, and not from the check's own"
            self._answer.gaps.append(f"{reason} checkpoint; give it an empty output folder")
        elif not has_trained_weights and not has_loaded:
            self._not_read(resumed, saved_at)
        elif launch.ending in ("crashed", "hung") or (launch.ending == "finished" and pair is None):
            self._failed(resumed, saved_at)
        elif launch.problem or pair is None:
            self._answer.gaps.append(f"in a resumed run, {launch.problem or 'no step could be observed'}")
        else:
            return True
        return False

    def _existing_checkpoint(self, resumed: Attempt) -> str | None:
        assert resumed.start
        usual = {each.path for each in self._unbroken.training.of(events.Deserialized)} | {*resumed.start.files.written}
        loaded = (each.path for each in resumed.training.of(events.Deserialized))
        return next((path for path in loaded if path not in usual and os.path.isfile(path)), None)

    def _not_read(self, resumed: Attempt, saved_at: int) -> None:
        problem, arguments = resumed.launch.problem, self._launcher.session.job.resume_with
        if arguments is None and not self._points:
            raise StartsAfresh(f"when run again, {problem}" if problem else "when run again, it starts from scratch")
        command = f"with `{arguments}`" if arguments else "when started again"
        effect = problem or "the script starts from scratch"
        places = (_crash_place(resumed), "it fails here"), (saves.save_place(self._unbroken.training), saves.SAVE_NOTE)
        message = f"{command}, the checkpoint of step {saved_at} is not read, and {effect}"
        self._add(finding("checkpoint-not-read", message, step=saved_at, locations=locations(*places)))

    def _failed(self, resumed: Attempt, saved_at: int) -> None:
        launch = resumed.launch
        if not launch.problem and self._launcher.session.job.resume_with is None and not self._points:
            raise StartsAfresh("when run again, it loads what it saved and does not train")
        if self._unbroken.training.saves_in_child:
            return self._answer.gaps.append(
                f"another process writes the checkpoints, and when resumed, {launch.problem}"
            )
        hangs = [each for each in launch.guard.errors if each.kind == "hang"]
        places = locations(
            (_crash_place(resumed), "it fails here"), (pairs.load_place(resumed.training), state.LOAD_NOTE)
        )
        message = f"resumed after step {saved_at}, {launch.problem or 'the script ends without another step'}"
        found = finding("resume-fails", message, step=saved_at, details=[each.message for each in hangs[:1]])
        if not launch.problem:
            found.fix = "check the step, the epoch and the position in the data that are restored: they end the loop"
        found.locations = [*(each for hang in hangs[:1] for each in hang.locations[:1]), *places]
        self._add(found)

    def _resume_again(self, earlier: _Resumed) -> None:
        """A script may count its position from the start of the launch, which only the next resume shows."""
        training = earlier.attempt.training.after(earlier.pair.unbroken, earlier.pair.at)
        if usable := _usable(earlier.attempt, training):
            self._resume(earlier.attempt, training, usable[0])

    def _interrupt_a_save(self) -> None:
        training = self._unbroken.training
        successive = [(one, other) for one, other in pairwise(self._unbroken.checkpoints) if other.before_writes]
        if not successive:
            return
        before, save = successive[-1]
        if not (write := saves.write_to_interrupt(training, save.before_writes, self._read & before.saved)):
            return
        like = before.files.find(max(before.changed, key=before.changed.__getitem__))
        folder = self._unbroken.launch.directory / "interrupted"
        files = checkpoints.with_partial_file(save.before_writes[write.number], write.path, like, folder)
        effect = self._failure_of(replace(before, files=files))
        if effect and (before not in self._resumed_from and self._failure_of(before)):
            return  # that checkpoint was not yet of any use
        self._points.append("after an interrupted save")
        if effect:
            is_kept = all(files.written.get(path) == before.files.written[path] for path in _state_files(before))
            self._add(saves.interrupted_save(training, write, effect, not is_kept))

    def _failure_of(self, checkpoint: Checkpoint) -> str | None:
        attempt = self._launcher.run("resuming from an interrupted save", checkpoint, 1)
        if len(attempt.training):
            pair = Pair.align(self._unbroken.training, attempt.training, checkpoint.step)
            is_learning = self._unbroken.training.steps[0].weights != pair.start.unbroken.weights
            return None if pair.has_trained_weights or not is_learning else "the script starts from scratch"
        return attempt.launch.problem if attempt.launch.ending in ("crashed", "hung") else None

    def _change_ranks(self) -> None:
        """Few scripts promise this, so what follows is a note."""
        world = self._unbroken.launch.world - 1
        if not world or not self._clean or self._launcher.session.solo:
            return
        earlier, ranks = self._clean[0], phrases.count(world, "rank")
        steps = 2 * self._launcher.plan.epoch + 1
        attempt = self._launcher.run(f"resuming on {ranks}", earlier.attempt.start, steps, world=world)
        if attempt.launch.problem or not len(attempt.training):
            reason = attempt.launch.problem or "it takes no step"
            return self._answer.remarks.append(f"the job cannot be resumed on {ranks}: {reason}")
        pair = Pair(self._unbroken.training, attempt.training, earlier.pair.at)
        effects = batches.on_other_ranks(pair)
        self._points.append(f"on {ranks}")
        if effects:
            message = f"resumed on {ranks} in place of {world + 1}, {effects}"
            places = locations((pair.load, state.LOAD_NOTE))
            self._add(finding("other-world-size", message, severity="note", step=pair.at, locations=places))

    def _order_of_sums(self) -> list[Finding]:
        wrappers = [
            group for each in self._unbroken.launch.run.everywhere(ModelLayout) for group in each.gradient_groups
        ]
        if self._has_ended or not any(len(each.ranks) >= _RANKS_THAT_REORDER and not each.sharded for each in wrappers):
            return []
        message = (
            "DDP sums the gradients of a launch's first step in a different order, so a resumed run differs by rounding"
        )
        details = ["the check kept that order for all steps, to allow a bitwise comparison"]
        return [finding("other-order-of-sums", message, severity="note", details=details)]


def chosen(unbroken: Attempt, training: TrainingRecord) -> list[Checkpoint]:
    """One in mid-epoch and one at an epoch's end. The second epoch is preferred, as a lost epoch number is 0."""
    usable, starts = _usable(unbroken, training), training.epoch_starts
    middles = [each for each in usable if each.step not in starts]
    later = [each for each in middles if len(starts) > 1 and each.step > starts[1]]
    return (later[:1] or middles[1:2] or middles[:1]) + [each for each in usable if each.step in starts][:2][-1:]


def _usable(attempt: Attempt, training: TrainingRecord) -> list[Checkpoint]:
    return [each for each in attempt.checkpoints if 0 < each.step <= len(training) - training.first - _FEWEST_STEPS]


def _point(pair: Pair) -> str:
    if pair.unbroken.first:
        return "a second time"
    if len(pair.unbroken.epoch_starts) == 1:
        return "between two steps"
    return "at an epoch's end" if pair.is_at_epoch_start else "in mid-epoch"


def _has_loaded(resumed: TrainingRecord, pair: Pair | None) -> bool:
    """A script that starts afresh may still read its log or its settings."""
    read = {each.path for each in resumed.of(events.Read)}
    was_loaded = pair is None or any(each.loaded for each in pair.start.resumed.pieces.values())
    return any(each.path in read or (was_loaded and not each.path) for each in resumed.of(events.Deserialized))


def _state_files(checkpoint: Checkpoint) -> set[str]:
    """Those that are no mere pointer or log."""
    return {path for path, size in checkpoint.changed.items() if 4 * size >= max(checkpoint.changed.values())}


def _longest_epoch(attempt: Attempt) -> int:
    return max((step.source.began.batches or 0 for step in attempt.training.steps if step.source), default=0)


def _crash_place(attempt: Attempt) -> Place | None:
    return attempt.launch.crash.user_place if attempt.launch.ending == "crashed" else None
