"""The `rng` question. Run A holds all that it needs."""

from instep.analysis.audit import rng
from instep.checker.session import Session
from instep.findings import NotChecked, Report


def answer(session: Session) -> Report:
    report = rng.report(session.first.run)
    # A shared stream that picks the batches has been reported as what it does to the data.
    told = {
        (each.file, each.line) for found in session.report.errors if found.kind == "data" for each in found.locations
    }
    echoes = [found for found in report.findings if all((each.file, each.line) in told for each in found.locations[:2])]
    report.findings = [found for found in report.findings if found not in echoes]
    if echoes:
        report.not_checked.append(
            NotChecked("rng", "its repeated stream is the cause of the `data` error: fix that first")
        )
    return report
