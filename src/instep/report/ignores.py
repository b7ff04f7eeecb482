"""Accepting a finding that the user intends. It stays in the report, as a note that says what accepted it."""

import os
import re
import tokenize
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from instep import config
from instep.report import sources
from instep.report.model import Finding, Location, Report

_COMMENT = re.compile(r"#\s*instep:\s*ignore\[([^\]]*)\]")


class Ignores:
    def __init__(self, slugs: Iterable[str] = (), project: config.Settings | None = None) -> None:
        """Raises SettingsError for an unknown slug, and for a wrong pyproject.toml if `project` is left out."""
        self._slugs = set(map(config.slug, slugs))
        self._project = project or config.load()

    def accept(self, finding: Finding) -> bool:
        """Make the finding a note if the user has accepted it, and say whether so. It may be called again."""
        if finding.is_fault and (reason := self._reason(finding)):
            finding.severity, finding.accepted = "note", reason
        return bool(finding.accepted)

    def apply(self, report: Report) -> Report:
        for finding in report.findings:
            self.accept(finding)
        return report

    def _reason(self, finding: Finding) -> str:
        for location in finding.locations:
            if {finding.slug, f"{finding.kind}/{finding.slug}"} & set(_commented(location)):
                return f"a comment at {location.file}:{location.line}"
        if finding.slug in self._slugs:
            return f"--ignore {finding.slug}"
        if finding.slug in self._project.ignore:
            return "`ignore` in pyproject.toml"
        blamed = os.path.realpath(finding.locations[0].file) if finding.locations else ""
        for glob, slugs in self._project.per_file_ignores.items():
            if finding.slug in slugs and (fnmatchcase(blamed, glob) or fnmatchcase(blamed, f"{glob}/*")):
                return "`per-file-ignores` in pyproject.toml"
        return ""


def _commented(location: Location) -> Iterator[str]:
    lines = sources.lines_of(location)
    lines, line = (lines, location.line) if lines else ([location.source.strip()], 1)
    if any("instep:" in each for each in lines):
        for comment in _comments_of_statement(lines, line):
            for slugs in _COMMENT.findall(comment):
                yield from (slug.strip() for slug in slugs.split(","))


def _comments_of_statement(lines: list[str], line: int) -> list[str]:
    """Those on any line of the statement, and on lines of their own just above it. Strings are not comments."""
    comments: list[str] = []
    begun = False
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens((f"{each}\n" for each in lines).__next__):
            if token.type == tokenize.COMMENT:
                comments.append(token.string)
            elif token.type == tokenize.NEWLINE and token.start[0] >= line:
                break
            elif token.type == tokenize.NEWLINE or not (begun or token.line.strip()):
                comments, begun = [], False
            elif token.type != tokenize.NL:
                begun = True
    return comments
