"""What every renderer does to keep the user's text as text, and the words that they share."""

import re
from typing import TextIO

from instep.report import Kind, Report, phrases

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_RANKS = re.compile(r"[\d,]+ ranks?")


def plain(text: str) -> str:
    """Users' text with its control characters spelled out, so that it cannot steer the terminal or begin a line."""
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


def passes(report: Report) -> list[tuple[str, str]]:
    """Kinds, and what was examined for them."""
    return _by_text({kind: report.examined.get(kind, "") for kind in report.passed})


def passes_in_brief(report: Report) -> list[str]:
    """'data (64 samples),' for each pass, with a number of ranks that they all share said once, at the end."""
    examined = {kind: report.examined.get(kind, "").split(", ") for kind in report.passed}
    first = next(iter(examined.values()), [])
    ranks = next((each for each in first if _RANKS.fullmatch(each)), "")
    if len(examined) < 2 or any(counts.count(ranks) != 1 or "; " in "".join(counts) for counts in examined.values()):
        ranks = ""
    own = {kind: ", ".join(each for each in counts if each != ranks) for kind, counts in examined.items()}
    items = [kind + f" ({text})" * bool(text) for kind, text in own.items()] + [f"all on {ranks}"] * bool(ranks)
    return [f"{item}," for item in items[:-1]] + items[-1:]


def not_applicable(report: Report) -> list[tuple[str, str]]:
    """Kinds, and why they do not apply."""
    return _by_text(report.not_applicable)


def _by_text(texts: dict[Kind, str]) -> list[tuple[str, str]]:
    return [(", ".join(kind for kind in texts if texts[kind] == text), text) for text in dict.fromkeys(texts.values())]


def verdict(report: Report) -> str:
    if report.command == "diff":
        unsure = "no difference found, but not everything could be compared"
        accepted = any(finding.accepted for finding in report.findings)
        return (
            "the runs diverge"
            if report.errors or report.warnings or accepted
            else "no difference found"
            if report.ok
            else unsure
        )
    errors, warnings = phrases.count(len(report.errors), "error"), phrases.count(len(report.warnings), "warning")
    if report.errors:
        return f"{errors} and {warnings} found" if report.warnings else f"{errors} found"
    if report.failures:
        return f"{warnings} found, and --strict makes warnings fail"
    found = f"{warnings} and no error found" if report.warnings else "no error found"
    return found if report.ok else f"{found}, but not everything could be checked"
