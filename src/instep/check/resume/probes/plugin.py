"""Watches the first launch for signs of checkpoints, and records each step of the question's own launches."""

import os
from pathlib import Path
from typing import Any

import msgspec

from instep.check import events as check_events
from instep.check.probes import journal as check_journal
from instep.check.resume import events
from instep.check.resume.probes.conditions import ConditionProbe
from instep.check.resume.probes.driver_line import DriverLine
from instep.check.resume.probes.files import CheckpointSaveProbe, FileProbe
from instep.check.resume.probes.first_run import UninterruptedRunProbe
from instep.check.resume.probes.steps import TrainingStepProbe
from instep.instrument.journal import Journal


def install(settings: dict[str, Any], directory: Path) -> None:
    config = msgspec.convert(settings, events.Config)
    journal = Journal(check_events.ProbeFailed)  # failures go to the launch's own journal
    journal.start(
        lambda: directory / f"{os.getpid()}-{len(check_journal.lineage.name)}{events.SUFFIX}",
        lambda: events.ResumeProcessStarted(check_journal.lineage.name),
    )
    if not config.steps:
        CheckpointSaveProbe(journal).install()
        UninterruptedRunProbe(journal).install()
        return
    line = DriverLine(directory, config)
    (steps := TrainingStepProbe(journal, config, directory, line)).install()
    CheckpointSaveProbe(journal, line.note_save).install()
    FileProbe(journal, config, line, steps).install()
    ConditionProbe(journal, config.conditions, line, steps).install()
