"""Reports as text, in colour on a terminal."""

import os
import sys
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from instep.report import Finding, Location, Report
from instep.report.text import not_applicable, open_questions, passes_in_brief, plain, verdict, write

_COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_GUTTER = "bold blue"
_UNLIMITED = sys.maxsize


def show(report: Report, file: TextIO) -> None:
    _print(report_text(report, _columns(file)), file)


def show_finding(finding: Finding, file: TextIO) -> None:
    _print(Text("\n") + finding_text(finding, _columns(file)), file)


def report_text(report: Report, columns: int = _UNLIMITED) -> Text:
    lines = [finding_text(finding, columns) for finding in report.findings]
    if report.traceback:  # behind a bar, since a CI runner obeys a line that begins with `::`, also after spaces
        lines += [Text.assemble(("| ", _GUTTER), plain(line)) for line in report.traceback.split("\n")]
    lines += [_wrapped(Text(), remark, columns) for remark in report.remarks]
    summary = _summary(report, columns)
    if summary and (report.remarks or report.traceback):
        lines.append(Text())
    return Text("\n").join([*lines, *summary, Text(verdict(report), "bold")])


def _summary(report: Report, columns: int) -> list[Text]:
    lines = []
    if passed := passes_in_brief(report):
        words = [word for item in passed for word in (item.split(" ") if len(item) > columns // 2 else [item])]
        lines.append(_filled(Text.assemble(("passed", "bold green"), ": "), words, columns))
    for kinds, reason in not_applicable(report):
        lines.append(_wrapped(Text.assemble(("does not apply", "bold"), ": "), f"{kinds}: {reason}", columns))
    for kinds, reason, waived in open_questions(report):
        label = "skipped" if waived else "not checked"
        lines.append(_wrapped(Text.assemble((label, "bold yellow"), ": "), f"{kinds}: {reason}", columns))
    return lines


def finding_text(finding: Finding, columns: int = _UNLIMITED) -> Text:
    colour = _COLOURS[finding.severity]
    title = Text.assemble((plain(f"{finding.severity}[{finding.kind}/{finding.slug}]"), colour), (": ", "bold"))
    lines = [_wrapped(title, finding.message, columns, "bold")]
    width = max([2, *(len(str(location.line)) for location in finding.locations)])
    for index, location in enumerate(finding.locations):
        lines += _excerpt(location, width, columns, *(("^", colour) if index == 0 else ("-", _GUTTER)))
    for detail in finding.details + [f"accepted by {finding.accepted}"] * bool(finding.accepted):
        is_command = detail.startswith("  ")  # it is left whole, to be copied
        bullet = Text.assemble((" " * width + " = ", _GUTTER))
        lines.append(_wrapped(bullet, detail, _UNLIMITED if is_command else columns, indent=len(bullet)))
    if finding.fix:
        label = Text.assemble((" " * width + "fix", "bold green"), ": ")
        lines.append(_wrapped(label, finding.fix, columns, indent=len(label)))
    return Text("\n").join([*lines, Text()])


def _excerpt(location: Location, width: int, columns: int, underline: str, colour: str) -> list[Text]:
    place = Text.assemble((" " * width + "--> ", _GUTTER), f"{plain(location.file)}:{location.line}")
    source, note = location.source, plain(location.note)
    if not source:
        return [place + Text(f"  {note}".rstrip(), colour)]
    start, end = location.span
    before, through, whole = (plain(part).expandtabs(4) for part in (source[:start], source[:end], source))
    marks = " " * cell_len(before) + underline * max(cell_len(through) - cell_len(before), 1)
    gutter, room = " " * width + " | ", columns - width - 3
    rows = [f"{marks} {note}".rstrip()]
    if note and cell_len(rows[0]) > room:
        rows = [marks, " " * min(cell_len(before), room - cell_len(note)) + note]
    numbered = Text.assemble((f"{location.line:>{width}} | ", _GUTTER), whole)
    return [place, numbered, *(Text.assemble((gutter, _GUTTER), (row, colour)) for row in rows)]


def _wrapped(label: Text, text: str, columns: int, style: str = "", indent: int = 2) -> Text:
    return _filled(label, text.split(" "), columns, style, indent)


def _filled(label: Text, words: list[str], columns: int, style: str = "", indent: int = 2) -> Text:
    """No word is broken, so a path stays whole. No line begins with `::`, which a CI runner would obey."""
    first, *rest = map(plain, words)
    text, used = first, label.cell_len + cell_len(first)
    for word in rest:
        if used + 1 + cell_len(word) > columns and word[:1] not in ("", ":"):
            text, used = f"{text}\n{' ' * indent}{word}", indent + cell_len(word)
        else:
            text, used = f"{text} {word}", used + 1 + cell_len(word)
    return Text.assemble(label, (text, style))


def _columns(file: TextIO) -> int:
    """Only a terminal gets wrapped lines. In a log each message stays on one, for grep."""
    try:
        return os.get_terminal_size(file.fileno()).columns or _UNLIMITED
    except (OSError, ValueError):
        return _UNLIMITED


def _print(text: Text, file: TextIO) -> None:
    console = Console(file=file, soft_wrap=True)
    with console.capture() as captured:
        console.print(text)
    write(captured.get(), file)
