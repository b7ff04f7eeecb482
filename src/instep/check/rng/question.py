"""The `rng` question. It launches the script again only to tell whether draws are why copies diverge."""

from instep.check.analysis.rank_trace import rank_traces
from instep.check.answer import Answer
from instep.check.launch.session import Session
from instep.check.rng.analysis import rules, unshared
from instep.report import Finding

PROBES = "instep.check.rng.probes.plugin"

_SHARED_DRAWS = "instep.check.rng.probes.shared_draws"


def answer(session: Session) -> Answer:
    data = (each for found in session.report.errors if found.kind == "data" for each in found.locations)
    result = rules.answer(session.first.run, {(each.file, each.line) for each in data})
    result.findings += _causes_of_drift(session)
    return result


def _causes_of_drift(session: Session) -> list[Finding]:
    """Ranks that split a model do not reduce the gradients of what they both hold, so other masks make it diverge."""
    if any(each.slug == "batches-differ" for each in session.report.errors):  # that explains the drift already
        return []
    drifts = [each for each in session.report.errors if each.slug in ("unreduced-gradient", "gradients-differ")]
    for suspects in unshared.suspects(rank_traces(session.first.run)) if drifts else []:
        plugins = {_SHARED_DRAWS: {"calls": [each.call for each in suspects]}}
        launch = session.launch("giving the ranks the same random numbers", plugins=plugins, is_altered=True)
        if not launch.problem and "drift" in launch.guard.passed and launch.steps >= session.first.steps:
            cause = unshared.finding_of(suspects)
            for drift in drifts:
                drift.locations, drift.fix = (
                    cause.locations[:1],
                    "give these ranks the same random numbers, as `rng` says",
                )
            return [cause]
    return []
