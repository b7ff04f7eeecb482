"""Reports as GitHub Actions' workflow commands, which become annotations on the blamed lines."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from instep.report import Finding, Location, Report
from instep.report.text import not_applicable, open_questions, passes, plain, write

_DATA = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}
_PROPERTY = {**_DATA, **str.maketrans({":": "%3A", ",": "%2C"})}


def show(report: Report, file: TextIO) -> None:
    write("".join(f"{line}\n" for line in annotations(report)), file)


@contextmanager
def as_text(file: TextIO) -> Iterator[None]:
    """GitHub obeys no command in what is written meanwhile, whatever the user's source holds."""
    token = secrets.token_hex(16)
    write(f"::stop-commands::{token}\n", file)
    try:
        yield
    finally:
        write(f"::{token}::\n", file)


def annotations(report: Report) -> Iterator[str]:
    for finding in report.findings:
        if not finding.accepted:
            yield _annotation(finding, "error" if report.strict and finding.is_fault else _LEVELS[finding.severity])
    for kinds, reason, waived in open_questions(report):
        if not waived:
            yield _command("warning", {"title": f"instep did not check {kinds}"}, [reason])
    answered = [f"passed: {kinds}" + f" ({examined})" * bool(examined) for kinds, examined in passes(report)]
    answered += [f"does not apply: {kinds}: {reason}" for kinds, reason in not_applicable(report)]
    if answered:
        yield _command("notice", {"title": "What instep examined"}, answered)


def _annotation(finding: Finding, level: str) -> str:
    properties = _position(finding.locations[0]) if finding.locations else {}
    lines = [finding.message, *(f"{each.file}:{each.line}: {each.note}" for each in finding.locations if each.note)]
    lines += [*finding.details, f"fix: {finding.fix}"] if finding.fix else finding.details
    return _command(level, {**properties, "title": f"instep: {finding.kind}/{finding.slug}"}, lines)


def _position(location: Location) -> dict[str, object]:
    """GitHub finds a file by its path from the root of the checkout, wherever the job ran."""
    path = os.path.relpath(location.file or os.curdir, os.environ.get("GITHUB_WORKSPACE") or os.curdir)
    position: dict[str, object] = {"file": path, "line": location.line}
    if location.columns:
        position |= {"col": location.columns[0] + 1, "endColumn": location.columns[1]}
    return position


def _command(level: str, properties: dict[str, object], lines: list[str]) -> str:
    message = "\n".join(map(plain, lines))
    fields = ",".join(f"{key}={plain(str(value)).translate(_PROPERTY)}" for key, value in properties.items())
    return f"::{level} {fields}::{message.translate(_DATA)}"
