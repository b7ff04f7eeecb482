"""Reports as text, in colour on a terminal."""

from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from instep.report import Finding, Location, Report
from instep.report.text import not_applicable, open_questions, passes, plain, verdict, write

_COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_GUTTER = "bold blue"


def show(report: Report, file: TextIO) -> None:
    _print(report_text(report), file)


def show_finding(finding: Finding, file: TextIO) -> None:
    _print(Text("\n") + finding_text(finding), file)


def report_text(report: Report) -> Text:
    lines = [finding_text(finding) for finding in report.findings]
    if report.traceback:  # behind a bar, since a CI runner obeys a line that begins with `::`, also after spaces
        lines += [Text.assemble(("| ", _GUTTER), plain(line)) for line in report.traceback.split("\n")]
    lines += [Text(plain(remark)) for remark in report.remarks]
    for kinds, examined in passes(report):
        lines.append(Text.assemble(("passed", "bold green"), f": {kinds}", f" ({plain(examined)})" if examined else ""))
    for kinds, reason in not_applicable(report):
        lines.append(Text.assemble(("does not apply", "bold"), f": {kinds}: ", plain(reason)))
    for kinds, reason, waived in open_questions(report):
        label = "skipped" if waived else "not checked"
        lines.append(Text.assemble((label, "bold yellow"), f": {kinds}: ", plain(reason)))
    lines.append(Text(verdict(report), "bold"))
    return Text("\n").join(lines)


def finding_text(finding: Finding) -> Text:
    colour = _COLOURS[finding.severity]
    title = f"{finding.severity}[{finding.kind}/{finding.slug}]"
    text = Text.assemble((plain(title), colour), (f": {plain(finding.message)}\n", "bold"))
    width = max([2, *(len(str(location.line)) for location in finding.locations)])
    for index, location in enumerate(finding.locations):
        text += _excerpt(location, width, *(("^", colour) if index == 0 else ("-", _GUTTER)))
    for detail in finding.details + [f"accepted by {finding.accepted}"] * bool(finding.accepted):
        text += Text.assemble((" " * width + " = ", _GUTTER), plain(detail), "\n")
    if finding.fix:
        text += Text.assemble((" " * width + "fix", "bold green"), ": ", plain(finding.fix), "\n")
    return text


def _excerpt(location: Location, width: int, underline: str, colour: str) -> Text:
    text = Text.assemble((" " * width + "--> ", _GUTTER), f"{plain(location.file)}:{location.line}")
    source, note = location.source, plain(location.note)
    if not source:
        return text + Text(f"  {note}".rstrip() + "\n", colour)
    start, end = location.span
    before, through, whole = (plain(part).expandtabs(4) for part in (source[:start], source[:end], source))
    marks = " " * cell_len(before) + underline * max(cell_len(through) - cell_len(before), 1)
    text += Text.assemble("\n", (f"{location.line:>{width}} | ", _GUTTER), whole, "\n")
    return text + Text.assemble((" " * width + " | ", _GUTTER), (f"{marks} {note}".rstrip(), colour), "\n")


def _print(text: Text, file: TextIO) -> None:
    console = Console(file=file, soft_wrap=True)
    with console.capture() as captured:
        console.print(text)
    write(captured.get(), file)
