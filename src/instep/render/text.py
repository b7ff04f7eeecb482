"""What every renderer does to keep the user's text as text, and the words that they share."""

import re
from typing import TextIO

from instep.findings import Report, phrases

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Users' text with its control characters spelled out, so that it cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def write(text: str, file: TextIO) -> None:
    encoding = file.encoding or "utf-8"
    file.write(text.encode(encoding, "backslashreplace").decode(encoding))
    file.flush()


def open_questions(report: Report) -> list[tuple[str, str, bool]]:
    """Kinds, reason and whether they were waived. A crash leaves all questions open for one reason."""
    kinds: dict[tuple[str, bool], list[str]] = {}
    for question in report.not_checked:
        kinds.setdefault((question.reason, question.waived), []).append(question.kind)
    return [(", ".join(names), *why) for why, names in kinds.items()]


def verdict(report: Report) -> str:
    if report.command == "diff":
        unsure = "no difference found, but not everything could be compared"
        accepted = any(finding.accepted for finding in report.findings)
        return "the runs part" if report.errors or accepted else "no difference found" if report.ok else unsure
    if report.errors:
        return f"{phrases.count(len(report.errors), 'error')} found"
    return "no error found" if report.ok else "no error found, but not everything could be checked"
