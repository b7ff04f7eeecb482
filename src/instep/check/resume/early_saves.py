"""Brings forward a save that no interval decides: one behind a comparison such as `step >= next_save`, or a signal."""

import signal
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from instep.check import events as check_events
from instep.check.resume import events
from instep.check.resume.analysis import noise
from instep.check.resume.analysis.conditions import Program, SaveCondition, follows_progress, seeks_a_checkpoint
from instep.check.resume.analysis.pairs import Pair
from instep.check.resume.examination import chosen
from instep.check.resume.launches import Attempt, ResumeLaunches
from instep.report.places import Place, line

SavingRun = tuple[ResumeLaunches, Attempt]

_MOST_TRIES = 3  # of comparisons, and of signals; each costs a launch
_STEPS_AFTER = 4  # that a short job must have left when it is interrupted


class EarlySaves:
    def __init__(self, program: Program, signals: list[int], launcher: ResumeLaunches, plain: Attempt) -> None:
        """`plain` is an unbroken run in which the script decided for itself."""
        self._program, self._signals, self._launcher, self._plain = program, signals, launcher, plain
        self.reached = set(_stacks(plain))  # the lines through which any launch has saved
        self._conditions = program.unreached(self.reached)
        self._step = max(min(launcher.plan.epoch + 1, len(plain.training) - _STEPS_AFTER), 1)

    @property
    def looks_for_a_checkpoint(self) -> bool:
        return bool(self._program.looks) and seeks_a_checkpoint(self._watched)

    def saving_runs(self) -> Iterator[tuple[SavingRun, str]]:
        """Each with what was done to the script."""
        counting = [(each, results) for each in self._conditions if (results := self._results(each))]
        for condition, results in counting[:_MOST_TRIES]:
            if found := self._at_comparison(results):
                yield found, f"the condition at {line(condition.place)} was overridden to trigger a save"
        for number in self._signals[:_MOST_TRIES]:
            if found := self._judged(*self._led(events.Conditions(signal=number, step=self._step))):
                yield found, f"the script was sent {signal.Signals(number).name}"

    @cached_property
    def _watched(self) -> list[events.ResumeEvent]:
        sites = self._program.looks.union(*(each.comparisons for each in self._conditions))
        steps = self._launcher.plan.unbroken_steps if self._conditions else 1
        launcher = self._with(events.Conditions(watched=sites))
        return launcher.run("finding when it saves", None, steps).training.first_process

    def _results(self, condition: SaveCondition) -> dict[str, bool]:
        """Only a comparison with the job's progress is changed, and none with a rank or a setting."""
        results = {}
        for site, wanted in condition.comparisons.items():
            seen = [each for each in self._watched if isinstance(each, events.Compared) and each.site == site]
            if (limit := follows_progress(seen)) is not None and seen[0].result != wanted:
                if (site, limit) in condition.in_file_name:  # the script may take that name for its step
                    return {}
                results[site] = wanted
        return results

    def _at_comparison(self, results: dict[str, bool]) -> SavingRun | None:
        launcher, attempt = self._led(events.Conditions(results=results, period=self._launcher.plan.resumable.period))
        if len(attempt.training) < len(self._plain.training):
            if not self._program.restores_progress:  # what it saves as it ends is a final model
                return None
            launcher, attempt = self._led(events.Conditions(results=results, step=self._step + 1))
        return self._judged(launcher, attempt)

    def _with(self, conditions: events.Conditions) -> ResumeLaunches:
        return ResumeLaunches(self._launcher.session, replace(self._launcher.plan, conditions=conditions))

    def _led(self, conditions: events.Conditions) -> SavingRun:
        return (launcher := self._with(conditions)), launcher.unbroken()

    def _judged(self, launcher: ResumeLaunches, attempt: Attempt) -> SavingRun | None:
        """The save counts only if the job trained as it does without it, at the same rates."""
        plain, launch = self._plain, attempt.launch
        has_exited = launch.ending == "crashed" and launch.world == 1
        if launch.problem and not (has_exited and not launch.run.everywhere(check_events.Crashed)):
            return None
        pair, stacks = Pair(plain.training, attempt.training, 0), set(_stacks(attempt))
        if stacks <= set(_stacks(plain)) or not len(pair) or any(pair.other_settings()):
            return None
        if len(attempt.training) >= len(plain.training):
            is_alike = pair.trains_alike or bool(noise.other_draw(pair))  # an evaluation before the save may draw
            attempt.checkpoints = [each for each in attempt.checkpoints if each.step < len(attempt.training)]
        else:  # it ended with the save, so the plain run shows how it should go on
            is_alike, launcher = pair.trains_alike, self._with(events.Conditions())
            recorded = [*attempt.training.of(events.Serialized), *plain.training.recorded]
            training = replace(plain.training, recorded=recorded, saves_in_child=attempt.training.saves_in_child)
            attempt = replace(plain, training=training, checkpoints=attempt.checkpoints[-1:])
        if not is_alike or not chosen(attempt, attempt.training):
            return None
        self.reached |= stacks
        return launcher, attempt


def _stacks(attempt: Attempt) -> Iterator[Place]:
    return (place for each in attempt.training.of(events.Serialized) for place in each.stack)
