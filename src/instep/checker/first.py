"""Run A: the launch that the questions begin from, tried until it is set up in a way that suits the script."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from instep.checker import crashes, limits
from instep.checker.launch import Launch
from instep.checker.session import Session
from instep.records import check

Plugins = Callable[[], dict[str, dict[str, Any]]]

_UNABRIDGED = 6  # marks of a track; a longer one leaves some out


def run(session: Session, plugins: Plugins) -> Launch:
    """A crash or a hang is the script's own only if it also comes without the shortening."""
    upset: Launch | None = None
    while True:
        launch = session.launch("first run", plugins=plugins(), audited=True)
        altered: set[str] = {remark.topic for remark in launch.run.everywhere(check.Remark)}
        if launch.ending == "retry":
            _heed(session, launch.run.everywhere(check.Retry)[0])
        elif launch.better_methods and not session.methods:
            session.methods = launch.better_methods
        elif launch.ending in ("crashed", "hung") and (gentler := limits.gentler(session.limits, altered)):
            upset = launch if "cut" not in altered and (launch.steps or launch.ending == "hung") else None
            session.limits = gentler
        elif (
            _never_stepped(launch) and "shortened" in altered and (longer := limits.with_longer_epochs(session.limits))
        ):
            session.limits = longer
        else:
            break
    if upset and launch.ending == "stopped":  # the whole job did not get as far as the shortened one
        if upset.ending == "hung" and (_parted_at_a_branch(upset) or _shortened_alike(upset)):
            return upset
        launch.remarks.append(
            f"when its loops were shortened, {upset.problem}{crashes.place_in(upset.output(upset.failed))}; "
            "run in full it was stopped earlier, so see whether the real job would do so too"
        )
    if any(stop.reason == "time" for stop in launch.run.everywhere(check.Stopped)):
        session.limits = replace(session.limits, steps=max(launch.steps, 1))
    return launch


def _heed(session: Session, retry: check.Retry) -> None:
    if retry.reason == "heavy":
        session.limits = limits.tighter(session.limits, retry.parameters)
    else:
        session.solo = True


def _never_stepped(launch: Launch) -> bool:
    return not launch.problem and not launch.steps and bool(launch.run.everywhere(check.Backward))


def _parted_at_a_branch(launch: Launch) -> bool:
    """Shortening can only have parted ranks that went through a loop's first turns together, each in its own arm."""
    sides = (track.own for each in launch.guard.errors if each.slug == "split-branch" for track in each.tracks)
    return any(len(own) <= _UNABRIDGED and len({*own}) == len(own) for own in sides)


def _shortened_alike(launch: Launch) -> bool:
    """Whether every rank lost the same: otherwise the shortening itself may have put them out of step."""
    remarks = {
        frozenset(each for each in rank.of(check.Remark) if each.topic != "substituted") for rank in launch.ranks
    }
    return len(remarks) == 1
