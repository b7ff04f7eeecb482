"""Words each fix for the framework that runs the script."""

from collections.abc import Iterable

from instep.check import events
from instep.check.launch_events import Run
from instep.report import Finding, catalogue


def frameworks_of(run: Run) -> tuple[str, ...]:
    """As `catalogue.FRAMEWORKS` names them, and none for a loop of the user's own."""
    return next((each.names for each in run.everywhere(events.Frameworks)), ())


def adapt(findings: Iterable[Finding], frameworks: tuple[str, ...]) -> None:
    """A fix that a rule wrote for its own case stays; the catalogue's general one gives way to the framework's."""
    for finding in findings:
        if (entry := catalogue.entries().get(finding.slug)) and finding.fix == entry.fix:
            finding.fix = entry.fix_for(frameworks)
