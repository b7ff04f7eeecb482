"""The `rng` question. Run A holds all that it needs."""

from instep.check.answer import Answer
from instep.check.launch.session import Session
from instep.check.rng.analysis import rules
from instep.report import Finding

PROBES = "instep.check.rng.probes.plugin"


def answer(session: Session) -> Answer:
    result = rules.answer(session.first.run)
    # A shared stream that picks the batches has been reported as what it does to the data.
    data = (each for found in session.report.errors if found.kind == "data" for each in found.locations)
    reported = {(each.file, each.line) for each in data}
    effects = [found for found in result.findings if reported.issuperset(_seed_and_draw(found))]
    result.findings = [found for found in result.findings if found not in effects]
    if effects:
        result.gaps.append("its repeated stream is the cause of the `data` error: fix that first")
    return result


def _seed_and_draw(found: Finding) -> list[tuple[str, int]]:
    return [(each.file, each.line) for each in found.locations if each.note != rules.CALLER_NOTE][:2]
