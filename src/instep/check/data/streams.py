"""The launch that reads iterable datasets further, which `data` and `hang` share through `Session.once`."""

from instep.check.data.analysis.rules import DataAnalysis
from instep.check.launch.session import Session
from instep.check.launch.supervisor import Launch


def read_further(session: Session) -> Launch | None:
    """None if the first launch has shown all that there is to see."""
    variation = DataAnalysis(session.first.run).stream_variation()
    return session.launch("reading the iterable datasets", variation=variation, audited=True) if variation else None
