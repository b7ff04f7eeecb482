"""The `data` question. The first launch answers most of it; others read streams further, and follow padding."""

from instep.check.analysis import sample_map
from instep.check.answer import Answer
from instep.check.data import padding
from instep.check.data.analysis.rules import DataAnalysis
from instep.check.data.streams import read_further
from instep.check.launch.session import Session
from instep.report import Finding

PROBES = "instep.check.data.probes.plugin"

_REORDERING = {"set-order", "string-hash", "completion-order", "thread-race"}
_STEPS_FOR_REPEATS = 3  # a few batches show how a sampler repeats its indices


def answer(session: Session) -> Answer:
    further = session.once(read_further)
    failure = further and further.problem
    streams = None if failure else further
    is_frozen = bool(streams and streams.variation.frozen_draws)
    analysis = DataAnalysis((streams if streams and not is_frozen else session.first).run)
    result = analysis.answer()
    result.gaps += [f"when its iterable datasets were read further, {failure}"] if failure else []
    errors = [each for each in result.findings if each.severity == "error"]
    if streams and is_frozen and not errors:
        result.findings += DataAnalysis(streams.run).without_augmentation()
    if any(each.slug == "same-batches" for each in errors) and analysis.repeats_on_every_rank():
        _excuse_repeated_augmentation(session, result.findings, len(analysis.traces))
    _blame_drift_on_batches(session, errors)
    result.seen = sample_map.lanes(analysis.traces)
    padding.follow(session, analysis.paddings(), result)
    cause = next((each for each in session.report.errors if each.slug in _REORDERING), None)
    effects = [each for each in errors if each.slug in ("ranks-overlap", "samples-dropped", "eval-leak")]
    if cause and effects:
        cause.details.append("it also differs between the ranks, so they build different datasets")
        result.findings = [each for each in result.findings if each not in effects]
        result.gaps.append(f"the ranks build different datasets until {cause.slug} is fixed")
    return result


def _blame_drift_on_batches(session: Session, errors: list[Finding]) -> None:
    """Ranks that split a model do not reduce the gradients of what they both hold, so other batches make it diverge."""
    cause = next((each for each in errors if each.slug == "batches-differ"), None)
    for drift in session.report.findings:
        if cause and drift.slug in ("unreduced-gradient", "gradients-differ"):
            drift.locations[:0], drift.fix = cause.locations[:1], "give these ranks the same batches, as `data` says"


def _excuse_repeated_augmentation(session: Session, findings: list[Finding], world: int) -> None:
    """A sampler that repeats each index keeps its number of copies on more ranks. One that divides nothing does not."""
    launch = session.launch("trying one more rank", world=world + 1, steps=_STEPS_FOR_REPEATS, audited=True)
    if launch.problem or launch.world != world + 1 or {*DataAnalysis(launch.run).copies_in_a_row()} != {world}:
        return
    findings[:] = [each for each in findings if each.slug != "same-batches"]
