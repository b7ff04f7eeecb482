"""The first launch, which the questions begin from, tried until it is set up in a way that suits the script."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from instep.check import events
from instep.check.launch.plan import Limits, Variation
from instep.check.launch.session import Session
from instep.check.launch.supervisor import Launch
from instep.check.shorten import limits

Plugins = Callable[[], dict[str, dict[str, Any]]]

_UNABRIDGED = 6  # marks of a track; a longer one leaves some out
_LONG_RUN_STEPS = 2000  # to get past a crash; that many steps of a small model take seconds


class Failure(NamedTuple):
    """A launch that crashed or hung while the job was shortened."""

    launch: Launch
    limits: Limits

    @property
    def reason(self) -> str:
        place = self.launch.crash.place
        if self.limits.whole is None:
            return f"{self.launch.problem}{place}"
        return (
            f"when the job was shortened, {self.launch.problem}{place}, and a longer run did not get past that line; "
            "fix it, or check with so little data and so few epochs that nothing is shortened"
        )


def run(session: Session, plugins: Plugins) -> tuple[Launch, Failure | None]:
    """The first launch, and any failure that no run has got past. Shortening caused those that one has."""
    failure: Failure | None = None
    while True:
        launch = session.launch("first run", plugins=plugins(), audited=True, save_in=session.job.save_in)
        altered: set[str] = {remark.topic for remark in launch.run.everywhere(events.Remark)}
        if launch.ending == "retry":
            _set_up_again(session, launch.run.everywhere(events.Retry)[0])
        elif launch.better_methods and not session.methods:
            session.methods = launch.better_methods
        elif session.leave_gpus_after(launch) or session.scale_down.revise(launch):
            continue
        elif _inputs_filled_memory(launch) and not session.limits.tightest:
            session.limits = limits.tighter(session.limits, 0)
        elif launch.ending in ("crashed", "hung") and (gentler := limits.gentler(session.limits, altered)):
            failure, session.limits = Failure(launch, session.limits), gentler
        elif (
            _never_stepped(launch) and "shortened" in altered and (longer := limits.with_longer_epochs(session.limits))
        ):
            session.limits = longer
        else:
            break
    if failure and (launch.problem or _ran_to_its_end(launch, session.limits)):
        failure = None
    if failure and session.limits.whole is None and _is_the_scripts_hang(failure.launch):
        return failure.launch, None
    if failure and not _got_past(failure, launch, session.limits):
        failure = _try_longer_runs(session, failure, launch)
        if failure and failure.limits.whole is None and _is_the_scripts_hang(failure.launch):
            return failure.launch, None
    else:
        failure = None
    if launch.was_too_heavy:
        session.limits = replace(session.limits, steps=max(launch.steps, 1))
    return launch, failure


def _set_up_again(session: Session, retry: events.Retry) -> None:
    if retry.reason == "heavy":
        session.limits = limits.tighter(session.limits, retry.parameters)
    else:
        session.solo = True


def _inputs_filled_memory(launch: Launch) -> bool:
    """Smaller batches would not help where the weights alone are too large."""
    is_estimated = bool(launch.run.everywhere(events.MemoryNeeded))
    return launch.ending == "no memory" and not is_estimated and bool(launch.run.everywhere(events.Forward))


def _never_stepped(launch: Launch) -> bool:
    return not launch.problem and not launch.steps and bool(launch.run.everywhere(events.Backward))


def _ran_to_its_end(launch: Launch, bounds: Limits) -> bool:
    """A trainer that was asked to finish has left out the rest of its epoch."""
    return launch.ending == "finished" and launch.steps < bounds.steps


def _got_past(failure: Failure, launch: Launch, bounds: Limits) -> bool:
    """Steps mark the same place in two launches before the first one, and where both were shortened alike."""
    is_comparable = not failure.launch.steps or bounds.whole is not None
    return is_comparable and launch.steps > failure.launch.steps


def _try_longer_runs(session: Session, failure: Failure, first: Launch) -> Failure | None:
    """First with whole epochs in a shortened loop, and then with nothing shortened."""
    if session.why_not_in_full(_LONG_RUN_STEPS, first):
        return failure
    loaders = frozenset(each.number for each in failure.launch.run.everywhere(events.LoaderInfo))
    if loaders:
        launch = _long_run(session, failure.limits, Variation(whole_loaders=loaders))
        if not launch.problem and (launch.ending == "finished" or _passes(launch) > _passes(failure.launch)):
            return None
    whole = replace(session.limits, whole=None, epochs=_LONG_RUN_STEPS)
    launch = _long_run(session, whole, Variation())
    if launch.ending in ("crashed", "hung"):
        return Failure(launch, whole)
    return failure if launch.problem or launch.ending != "finished" else None


def _long_run(session: Session, bounds: Limits, variation: Variation) -> Launch:
    usual, session.limits = session.limits, bounds
    try:
        return session.launch("retrying with a longer run", variation=variation, steps=_LONG_RUN_STEPS)
    finally:
        session.limits = usual


def _passes(launch: Launch) -> int:
    """Over loaders, on all ranks."""
    return len(launch.run.everywhere(events.PassBegan))


def _is_the_scripts_hang(launch: Launch) -> bool:
    return launch.ending == "hung" and (_diverged_at_a_branch(launch) or _shortened_alike(launch))


def _diverged_at_a_branch(launch: Launch) -> bool:
    """Shortening can only have split ranks that ran a loop's first iterations together, each in its own arm."""
    sides = (track.own for each in launch.guard.errors if each.slug == "split-branch" for track in each.tracks)
    return any(len(own) <= _UNABRIDGED and len({*own}) == len(own) for own in sides)


def _shortened_alike(launch: Launch) -> bool:
    """Whether every rank lost the same: otherwise the shortening itself may have put them out of step."""
    remarks = {
        frozenset(each for each in rank.of(events.Remark) if each.topic in ("shortened", "cut"))
        for rank in launch.ranks
    }
    return len(remarks) == 1
