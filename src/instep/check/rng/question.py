"""The `rng` question. Run A holds all that it needs."""

from instep.check.answer import Answer
from instep.check.launch.session import Session
from instep.check.rng.analysis import rules

PROBES = "instep.check.rng.probes.plugin"


def answer(session: Session) -> Answer:
    result = rules.answer(session.first.run)
    # A shared stream that picks the batches has been reported as what it does to the data.
    told = {
        (each.file, each.line) for found in session.report.errors if found.kind == "data" for each in found.locations
    }
    echoes = [found for found in result.findings if all((each.file, each.line) in told for each in found.locations[:2])]
    result.findings = [found for found in result.findings if found not in echoes]
    if echoes:
        result.gaps.append("its repeated stream is the cause of the `data` error: fix that first")
    return result
