"""The part of the `hang` question that shortening hides: a loop that is longer on one rank than on another."""

from instep.check.analysis.loop_ends import runs_to_its_end
from instep.check.answer import Answer
from instep.check.data.streams import read_further
from instep.check.hang.analysis.lengths import uneven
from instep.check.launch.plan import Variation
from instep.check.launch.session import Session
from instep.check.launch.supervisor import Launch
from instep.check.shorten import limits
from instep.report import Finding

_MOST_LOOPS = 3  # each takes up to two launches
_STEPS_A_BATCH = 2  # a GAN steps two optimizers
_LABEL = "trying uneven epochs"


def answer(session: Session) -> Answer:
    """It adds to the guard's answer, and has no evidence of its own."""
    further = session.once(read_further)
    failure = further and further.problem
    result = Answer(gaps=[f"when its iterable datasets were read further, {failure}"] if failure else [])
    loops = uneven((session.first if failure else further or session.first).run)
    result.gaps += [f"a loop has {each}, and was not tried" for each in loops[_MOST_LOOPS:]]
    for each in loops[:_MOST_LOOPS]:
        launch = session.launch(_LABEL, variation=Variation(longer=each.longer))
        if _hangs(launch) and not runs_to_its_end(each.place):  # the real job may leave it before any rank runs out
            loaders = frozenset(name for name in each.names.values() if isinstance(name, int))
            longest = max(each.lengths.values())
            reason = session.why_not_in_full(longest, session.first) if loaders else "it reads no DataLoader"
            if reason:
                doubt = f"a loop has {each}, and the ranks hang unless the script leaves it before then"
                return Answer(gaps=[f"{doubt}; it was not run in full, since {reason}"])
            steps = limits.LIGHT.epochs * _STEPS_A_BATCH * longest
            launch = session.launch(_LABEL, variation=Variation(whole_loaders=loaders), steps=steps)
        if hangs := _hangs(launch):
            return Answer(findings=[each.explain(hangs[0])])
        if launch.problem or "hang" not in launch.guard.passed:
            problem = launch.problem or "the ranks' collectives could not be compared"
            result.gaps.append(f"a loop has {each}, and in a run with unequal lengths, {problem}")
    return result


def _hangs(launch: Launch) -> list[Finding]:
    return [each for each in launch.guard.errors if each.kind == "hang"]
