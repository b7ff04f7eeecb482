"""For a script that saves only when it has finished, and trains on from that checkpoint when it is started again.

No unbroken run takes the further steps, so only the state that they begin from can be compared.
"""

from instep.check.answer import Answer, evidence
from instep.check.launch.session import Session
from instep.check.resume.analysis import state
from instep.check.resume.analysis.pairs import Pair
from instep.check.resume.launches import ResumeLaunches
from instep.check.resume.plans import Plan

_EXTENT = (
    "resume: the script saves only when its training has ended, so an interrupted launch loses all of its steps; "
    "the next launch's weights and optimizer state were compared, and not its data, RNG or schedule"
)


def answer(session: Session) -> Answer | None:
    """None unless the next launch trains on from the weights of the last step."""
    steps = session.first.steps
    launcher = ResumeLaunches(session, Plan(session.limits, steps))
    whole = launcher.run("running to the end", None, steps + 1, waits_until=1, keeps_end=True)
    if whole.launch.problem or not whole.training.has_finished or not whole.checkpoints:
        return None
    again = launcher.run("running again", whole.checkpoints[-1], 1)
    if again.launch.problem or not len(again.training) or len(whole.training) < 2:
        return None
    pair = Pair(whole.training, again.training, len(whole.training) - 1)
    if not pair.has_trained_weights or state.lost_weights(pair):  # it may mean to save its best or averaged weights
        return None
    examined = f"{evidence(rank=whole.launch.world)}, the weights and optimizer state after a finished launch"
    return Answer(findings=list(state.lost_optimizers(pair)), examined=examined, remarks=[_EXTENT])
