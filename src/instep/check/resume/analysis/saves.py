"""Findings about the checkpoint files: one that cannot be resumed from, a stale one, and a save that is not atomic."""

import os
import re
from collections.abc import Collection

from instep.check.analysis.blame import locations
from instep.check.resume import events
from instep.check.resume.analysis.pairs import Pair
from instep.check.resume.analysis.records import TrainingRecord
from instep.check.resume.analysis.state import LOAD_NOTE
from instep.report import Finding
from instep.report.catalogue import finding
from instep.report.places import Place

SAVE_NOTE = "the checkpoint is written here"


def save_place(unbroken: TrainingRecord) -> Place | None:
    return next((each.stack[0] for each in unbroken.of(events.Serialized) if each.stack), None)


def shown(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def older_checkpoint(pair: Pair, saved_at: int, newest: Collection[str]) -> Finding | None:
    """The script took a checkpoint whose name sorts after the newest one's, though its number is smaller."""
    for read in pair.resumed.of(events.Read) if pair.at < saved_at else ():
        alike = (path for path in newest if re.sub(r"\d+", "0", path) == re.sub(r"\d+", "0", read.path))
        if path := next((each for each in alike if each < read.path), None):
            return finding(
                "older-checkpoint",
                f"the job resumes from {shown(read.path)}, though {shown(path)} is newer",
                step=pair.at,
                locations=locations((pair.load, LOAD_NOTE), (save_place(pair.unbroken), SAVE_NOTE)),
                details=["as text, a name with a smaller number can sort last"],
            )
    return None


def write_to_interrupt(
    unbroken: TrainingRecord, numbers: Collection[int], read: Collection[str]
) -> events.Opened | None:
    """Of one save's writes: one into a file that a resume reads, or else the last of a serializer."""
    atomic = {each.number for each in unbroken.of(events.Replaced)}
    opened = [each for each in unbroken.of(events.Opened) if each.number in numbers and each.number not in atomic]
    serialized = {os.path.basename(each.path) for each in unbroken.of(events.Serialized)}
    return max(
        reversed(opened),
        key=lambda each: (each.path in read, os.path.basename(each.path) in serialized),
        default=None,
    )


def interrupted_save(unbroken: TrainingRecord, write: events.Opened, effect: str, is_only_copy: bool) -> Finding:
    """A trainer's half-written new checkpoint has to be deleted by hand, but costs no more than any kill."""
    is_mild = not is_only_copy and all(each.by_trainer for each in unbroken.of(events.Serialized))
    kept = "no complete checkpoint is left" if is_only_copy else "an older checkpoint is still there, but is not used"
    return finding(
        "save-not-atomic",
        f"if the job is killed while it writes {shown(write.path)}, then in the next launch {effect}",
        severity="note" if is_mild else "warning",
        locations=locations((write.place, "this writes the file under its final name")),
        details=[kept],
    )
