"""The `scaling` question: do N ranks compute what one process would on the same samples?"""

from typing import Any

from instep.check import events as check_events
from instep.check.answer import ONE_PROCESS, Answer
from instep.check.launch.session import Session
from instep.check.scaling import events as scaling_events
from instep.check.scaling.analysis import NoVerdict, pairing, wording
from instep.check.scaling.comparison import Comparison
from instep.check.scaling.launch_events import Run
from instep.check.scaling.launches import PLUGIN, Launcher, events_of

_MOST_STEPS = 32  # past the end of the first epoch, with its uneven batch
_FEWEST_STEPS = 2  # the first may begin from zeros that hide a fault
_SECONDS = 0.75  # of training in one launch, as the first run timed it
_WEIGHT_BYTES = 256 << 20  # of all steps' weights on the tape
_LIGHT_BYTES = 40 << 20  # of weights, up to which two launches run at once


def plugins(session: Session) -> dict[str, dict[str, Any]]:
    return {PLUGIN: {}}


def answer(session: Session) -> Answer:
    watched = events_of(session.first)
    result = Answer(
        findings=[
            wording.scaled_clip(each) for each in watched.of(scaling_events.Feature, 0) if each.name == "scaled-clip"
        ]
    )
    try:
        if failures := watched.of(scaling_events.Failed):
            raise NoVerdict(failures[0].reason)
        if session.first.world == 1 and not (session.nproc > 1 and watched.feature("data-parallel")):
            result.not_applicable = ONE_PROCESS
            return result
        devices, steps = _devices(session), _steps(watched, session.first.steps)
        is_light = all(each.weight_bytes < _LIGHT_BYTES for each in watched.of(scaling_events.Pace))
        Comparison(Launcher(session, pairing.seam_of(session.first.ranks[0]), steps, is_light), devices, result).run()
    except NoVerdict as reason:
        result.gaps.append(str(reason))
    return result


def _devices(session: Session) -> int:
    """How many ranks or replicas share a batch."""
    first = session.first
    if not first.steps:
        raise NoVerdict("the script took no step with a torch.optim optimizer")
    if any(finding.kind in ("hang", "drift") and not finding.accepted for finding in session.report.errors):
        raise NoVerdict("the ranks are out of step with each other; fix that first")
    if first.world == 1:
        return session.nproc
    if {each.world for each in first.run.everywhere(check_events.Joined)} != {first.world}:
        raise NoVerdict("the script's processes did not all join one process group")
    return first.world


def _steps(watched: Run, taken: int) -> int:
    paces = watched.of(scaling_events.Pace, 0)
    if not paces:
        return taken
    seconds = sorted(each.seconds for each in paces)[(len(paces) - 1) // 2]
    affordable = min(_SECONDS / max(seconds, 1e-6), _WEIGHT_BYTES / max(1, *(each.weight_bytes for each in paces)))
    optimizers = len({each.weight_bytes for each in paces})
    return min(taken, _MOST_STEPS, max(int(affordable), _FEWEST_STEPS * optimizers))
