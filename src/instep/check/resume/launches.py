"""The launches of the `resume` question: an unbroken run, and runs that begin from the files that it left."""

import shlex
from dataclasses import dataclass, field
from typing import Any

import msgspec

from instep.check import events as check_events
from instep.check.launch.plan import Variation
from instep.check.launch.session import Session
from instep.check.launch.supervisor import Launch
from instep.check.resume import events
from instep.check.resume.analysis.records import TrainingRecord
from instep.check.resume.checkpoints import AT_THE_END, Checkpoint, CheckpointKeeper
from instep.check.resume.plans import Plan

PLUGIN = "instep.check.resume.probes.plugin"
PLACEHOLDER = "{checkpoint}"


@dataclass(eq=False)
class Attempt:
    launch: Launch
    training: TrainingRecord
    start: Checkpoint | None  # that it began from
    checkpoints: list[Checkpoint] = field(default_factory=list)  # that it wrote

    @property
    def has_read(self) -> bool:
        return bool(self.training.of(events.Read))


class ResumeLaunches:
    def __init__(self, session: Session, plan: Plan) -> None:
        self.session, self.plan = session, plan
        self._words = shlex.split(session.job.resume_with or "")
        self._ranks = frozenset(rank.number for rank in session.first.ranks if rank.of(check_events.Stepped))
        self._path: int | None = None  # which of a checkpoint's paths the script takes

    @property
    def names_checkpoint(self) -> bool:
        return any(PLACEHOLDER in word for word in self._words)

    def unbroken(self) -> Attempt:
        plan = self.plan
        return self.run("an uninterrupted run", None, plan.unbroken_steps, plan.last_checkpoint, reports_writes=True)

    def resume(self, checkpoint: Checkpoint, keeps_checkpoints: bool = False) -> Attempt:
        """The first time, it tries what `{checkpoint}` may stand for until the script takes one."""
        steps, until = self.plan.resumed_steps, self.plan.epoch + 1 if keeps_checkpoints else 0
        if self._path is not None or not self.names_checkpoint:
            return self.run("resuming", checkpoint, steps, until)
        tried = []
        for self._path in range(len(checkpoint.paths)):
            tried.append(self.run("resuming", checkpoint, steps, until))
            if tried[-1].has_read and len(tried[-1].training):
                return tried[-1]
        self._path = next((number for number, each in enumerate(tried) if each.has_read), 0)
        return tried[self._path]

    def run(
        self,
        label: str,
        start: Checkpoint | None,
        steps: int,
        waits_until: int = 0,
        *,
        world: int | None = None,
        variation: Variation = Variation(),  # noqa: B008
        **settings: Any,
    ) -> Attempt:
        saved = start.saved if start else frozenset()
        conditions = events.Conditions() if start and self.plan.conditions.step else self.plan.conditions
        config = events.Config(steps=steps, waits_until=waits_until, watched=saved, conditions=conditions, **settings)
        may_end_with_save = config.keeps_end or bool(waits_until and conditions.step)
        keeper = CheckpointKeeper(self._ranks, saved, keeps_end=may_end_with_save)
        launch = self.session.launch(
            label,
            world=world,
            plugins={PLUGIN: msgspec.to_builtins(config)},
            variation=variation,
            arguments=self._arguments(start) if start else (),
            files=start.files if start else None,
            observer=keeper.observing,
            bounds=self.plan.limits,
        )
        training = TrainingRecord.read(launch.directory, launch.run, launch.ending == "finished")
        for each in keeper.checkpoints:
            each.step = len(training) if each.step == AT_THE_END else each.step
        return Attempt(launch, training, start, keeper.checkpoints)

    def _arguments(self, start: Checkpoint) -> list[str]:
        if not self.names_checkpoint:
            return self._words
        path = start.paths[min(self._path or 0, len(start.paths) - 1)]
        return [word.replace(PLACEHOLDER, path) for word in self._words]
