"""The `scaling` question: do N ranks compute what one process would on the same samples?"""

from typing import Any

from instep.analysis.scaling import NoVerdict, pairing, wording
from instep.checker.scaling.comparison import Comparison
from instep.checker.scaling.launches import PLUGIN, Launcher, events_of
from instep.checker.session import Session
from instep.findings import NotChecked, Report
from instep.records import check, scaling
from instep.records.scaling_run import Run

_MOST_STEPS = 32  # past the end of the first epoch, with its uneven batch
_FEWEST_STEPS = 2  # the first may begin from zeros that hide a fault
_SECONDS = 0.75  # of training in one launch, as the first run timed it
_WEIGHT_BYTES = 256 << 20  # of all steps' weights on the tape
_LIGHT_BYTES = 40 << 20  # of weights, up to which two launches run at once


def plugins(session: Session) -> dict[str, dict[str, Any]]:
    return {PLUGIN: {}}


def answer(session: Session) -> Report:
    watched = events_of(session.first)
    report = Report(
        findings=[wording.scaled_clip(each) for each in watched.of(scaling.Feature, 0) if each.name == "scaled-clip"]
    )
    try:
        devices, steps = _devices(session, watched), _steps(watched, session.first.steps)
        is_light = all(each.weight_bytes < _LIGHT_BYTES for each in watched.of(scaling.Pace))
        Comparison(Launcher(session, pairing.seam_of(session.first.ranks[0]), steps, is_light), devices, report).run()
        report.passed.append("scaling")
    except NoVerdict as reason:
        report.not_checked.append(NotChecked("scaling", str(reason)))
    return report


def _devices(session: Session, watched: Run) -> int:
    """How many ranks or replicas share a batch."""
    first = session.first
    if not first.steps:
        raise NoVerdict("the script took no step with a torch.optim optimizer")
    if any(finding.kind in ("hang", "drift") and not finding.accepted for finding in session.report.errors):
        raise NoVerdict("the ranks are out of step with each other; fix that first")
    if first.world > 1 and all(each.world == first.world for each in first.run.everywhere(check.Joined)):
        if first.run.everywhere(check.Joined):
            return first.world
    elif first.world == 1 and session.nproc > 1 and watched.feature("data-parallel"):
        return session.nproc
    raise NoVerdict("the script ran as a single process, with no process group or DataParallel to compare it with")


def _steps(watched: Run, taken: int) -> int:
    paces = watched.of(scaling.Pace, 0)
    if not paces:
        return taken
    seconds = sorted(each.seconds for each in paces)[(len(paces) - 1) // 2]
    affordable = min(_SECONDS / max(seconds, 1e-6), _WEIGHT_BYTES / max(1, *(each.weight_bytes for each in paces)))
    optimizers = len({each.weight_bytes for each in paces})
    return min(taken, _MOST_STEPS, max(int(affordable), _FEWEST_STEPS * optimizers))
