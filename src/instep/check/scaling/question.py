"""The `scaling` question: do N ranks compute what one process would on the same samples?"""

import statistics
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from instep.check import events as check_events
from instep.check.answer import ONE_PROCESS, Answer
from instep.check.launch.session import Session
from instep.check.scaling import events as scaling_events
from instep.check.scaling.analysis import NoVerdict, pairing, wording
from instep.check.scaling.comparison import ScalingComparison
from instep.check.scaling.launches import PLUGIN, ReplayLauncher, events_of
from instep.check.scaling.layouts.comparison import LayoutComparison
from instep.report import Kind

_MOST_STEPS = 32  # past the end of the first epoch, with its uneven batch
_FEWEST_STEPS = 2  # the first may begin from zeros that hide a fault
_WEIGHT_BYTES = 256 << 20  # of all steps' recorded weights
_WORK = 20_000_000_000  # multiply-adds in one launch, which one core does in under a second
_WORK_OF_A_WEIGHT_BYTE = 20  # updating a weight takes as long as this many for each of its bytes
_LIGHT_BYTES = 40 << 20  # of weights, up to which two launches run at once
_OUT_OF_STEP = "the ranks are out of sync; fix that first"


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
        if failures := watched.of(scaling_events.LaunchUnusable):
            raise NoVerdict(failures[0].reason)
        has_replicas = session.nproc > 1 and watched.feature("data-parallel")
        if session.first.world == 1 and not (has_replicas or session.job.against):
            result.not_applicable = ONE_PROCESS
            return result
        devices = _devices(session)
        work = [each.multiply_adds for each in session.first.ranks[0].of(check_events.Work)]
        sizes = [each.weight_bytes for each in watched.of(scaling_events.OptimizerSize, 0)]
        steps = steps_to_compare(session.first.steps, work, sizes)
        is_light = all(each.weight_bytes < _LIGHT_BYTES for each in watched.of(scaling_events.OptimizerSize))
        source = pairing.batch_source_of(session.first.ranks[0])
        _compare(session, partial(ReplayLauncher, session, source, steps, is_light), devices, result)
    except NoVerdict as reason:
        result.gaps.append(str(reason))
    return result


def _compare(session: Session, launcher: Callable[[], ReplayLauncher], devices: int, result: Answer) -> None:
    """The topology chooses which comparison comes first. Each hands over where the ranks turn out otherwise."""
    is_divided = bool(session.job.against) or pairing.is_model_parallel(session.first.run)
    if is_divided and LayoutComparison(launcher(), result).run():
        return
    if _has_error(session, "drift"):
        raise NoVerdict(_OUT_OF_STEP)
    try:
        ScalingComparison(launcher(), devices, result).run()
    except pairing.NotReplicas as reason:
        try:
            is_answered = not is_divided and LayoutComparison(launcher(), result).run()
        except NoVerdict as other:
            raise NoVerdict(f"{reason}; when treated as model-parallel, {other}") from None
        if not is_answered:
            raise


def _has_error(session: Session, kind: Kind) -> bool:
    return any(finding.kind == kind and not finding.accepted for finding in session.report.errors)


def _devices(session: Session) -> int:
    """How many ranks or replicas share a batch."""
    first = session.first
    if not first.steps:
        raise NoVerdict("the script took no step with a torch.optim optimizer")
    if _has_error(session, "hang"):
        raise NoVerdict(_OUT_OF_STEP)
    if first.world == 1:
        return session.nproc
    if {each.world for each in first.run.everywhere(check_events.Joined)} != {first.world}:
        raise NoVerdict("the script's processes did not all join one process group")
    return first.world


def steps_to_compare(taken: int, work: list[int], optimizer_bytes: list[int]) -> int:
    """From counts alone, so that a busy machine compares as many as an idle one.

    The first run took `taken` steps. `work` is what it had computed by each of its backward passes.
    """
    if not optimizer_bytes:
        return taken
    weight_bytes = max(1, *optimizer_bytes)
    passes = [after - before for before, after in pairwise([0, *work])]
    typical = statistics.median_low(passes or [0])  # some follow an evaluation, which the comparison may not reach
    step = typical * max(round(len(passes) / taken), 1) + weight_bytes * _WORK_OF_A_WEIGHT_BYTE
    affordable = min(_WORK // step, _WEIGHT_BYTES // weight_bytes)
    return min(taken, _MOST_STEPS, max(affordable, _FEWEST_STEPS * len(optimizer_bytes)))
