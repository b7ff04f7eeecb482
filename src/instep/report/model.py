"""The report, exactly as `--json` writes it."""

import os
from typing import Literal, get_args

from msgspec import Struct

from instep.report.places import Place
from instep.report.sample_map import ProcessEpoch

FORMAT = 2

Kind = Literal["hang", "drift", "data", "rng", "unrepeatable", "scaling", "resume", "rounding"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # the most severe first


class Location(Struct, frozen=True):
    file: str
    line: int
    note: str = ""
    source: str = ""  # the line's text
    columns: tuple[int, int] | None = None  # the characters of `source` to underline
    before: tuple[str, ...] = ()  # the lines around it, added when the report is delivered
    after: tuple[str, ...] = ()

    @property
    def span(self) -> tuple[int, int]:
        """`columns`, or else the whole line without its indent."""
        start, end = self.columns or (len(self.source) - len(self.source.lstrip()), len(self.source))
        return max(start, 0), max(start, end, 0)

    @classmethod
    def at(cls, place: Place, note: str = "") -> "Location":
        """Paths below the working folder are shown relative to it."""
        file = os.path.normpath(place.file).removeprefix(os.getcwd() + os.sep)
        return cls(file, place.line, note, place.source, place.columns)


class Mark(Struct, frozen=True):
    """One thing that a rank did."""

    label: str  # short, such as "all_reduce" or "if: False"
    kind: Literal["call", "branch", "step", "wait", "end"] = "call"
    note: str = ""  # the long form, such as the payload and the line


class Track(Struct):
    """What some ranks did around the moment when the ranks diverged. Ranks that did the same share a track."""

    ranks: list[int]
    shared: list[Mark]  # the last things on which all tracks agree, oldest first
    own: list[Mark]  # from the split on
    name: str = ""  # shown in place of the ranks


class LayerError(Struct, frozen=True):
    """How far one layer is from the reference, relatively. None was not measured, or was not finite."""

    name: str
    float32: float | None
    float64: float | None


class Finding(Struct, kw_only=True):
    kind: Kind
    slug: str
    severity: Severity = "error"
    ranks: list[int] = []
    step: int | None = None  # finished optimizer steps
    message: str
    fix: str = ""
    locations: list[Location] = []  # the user's line that is most to blame comes first
    details: list[str] = []
    accepted: str = ""  # what turned this error or warning into a note, if the user did
    tracks: list[Track] = []
    layers: list[LayerError] = []  # in the model's order

    @property
    def is_fault(self) -> bool:
        return self.severity != "note"


class NotChecked(Struct):
    kind: Kind
    reason: str
    waived: bool = False


class Report(Struct, kw_only=True):
    format: int = FORMAT
    command: str = ""  # the subcommand that made it
    subject: str = ""  # the script, or the two records
    strict: bool = False  # warnings fail too
    findings: list[Finding] = []
    passed: list[Kind] = []
    examined: dict[Kind, str] = {}  # the evidence for each pass, in a few words: "2 ranks, 12 steps"
    not_checked: list[NotChecked] = []
    not_applicable: dict[Kind, str] = {}  # why it is certain that there is nothing to examine
    remarks: list[str] = []  # facts about the run that are no finding
    traceback: str = ""  # of the script, if it crashed; the only text that has several lines
    seen: list[ProcessEpoch] = []

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "warning"]

    @property
    def failures(self) -> list[Finding]:
        """The findings that give exit status 1."""
        return self.errors + self.warnings if self.strict else self.errors

    @property
    def exit_status(self) -> int:
        if self.failures:
            return 1
        return 3 if any(not question.waived for question in self.not_checked) else 0

    @property
    def ok(self) -> bool:
        """Nothing was found that fails, and every question was answered or waived."""
        return self.exit_status == 0
