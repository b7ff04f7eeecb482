"""Run A: the launch that the questions begin from, tried until it is set up in a way that suits the script."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from instep.checker import crashes, limits
from instep.checker.launch import Launch
from instep.checker.session import Session
from instep.records import check

Plugins = Callable[[], dict[str, dict[str, Any]]]


def run(session: Session, plugins: Plugins) -> Launch:
    """A crash or a hang is the script's own only if it also comes without the shortening."""
    hung: Launch | None = None
    crashed: Launch | None = None
    while True:
        launch = session.launch("first run", plugins=plugins(), audited=True)
        altered = {remark.topic for remark in launch.run.everywhere(check.Remark)}
        if launch.ending == "retry":
            _heed(session, launch.run.everywhere(check.Retry)[0])
        elif launch.better_methods and not session.methods:
            session.methods = launch.better_methods
        elif launch.ending in ("crashed", "hung") and (gentler := limits.gentler(session.limits, altered)):
            hung = launch if launch.ending == "hung" and _shortened_alike(launch) else None
            crashed = launch if launch.ending == "crashed" and launch.steps else None
            session.limits = gentler
        elif (
            _never_stepped(launch) and "shortened" in altered and (longer := limits.with_longer_epochs(session.limits))
        ):
            session.limits = longer
        else:
            break
    if hung and launch.ending == "stopped":  # the whole job did not get as far as the shortened one
        return hung
    if crashed and launch.ending == "stopped":
        launch.remarks.append(
            f"when its loops were shortened, {crashed.problem}{crashes.place_in(crashed.output(crashed.failed))}; "
            "run in full it was stopped earlier, so see whether the real job would crash there"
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


def _shortened_alike(launch: Launch) -> bool:
    """Whether every rank lost the same: otherwise the shortening itself may have put them out of step."""
    remarks = {
        frozenset(each for each in rank.of(check.Remark) if each.topic != "substituted") for rank in launch.ranks
    }
    return len(remarks) == 1 and not any(each.topic == "cut" for each in remarks.pop())
