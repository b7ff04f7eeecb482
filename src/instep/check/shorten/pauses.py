"""The first run has waited through the script's pauses, such as for an upload; the others need not."""

import time
from collections.abc import Callable

from instep.instrument import steps, user_code
from instep.instrument.probe import Probe

_LONGEST_PAUSE = 0.05  # seconds; a loop that polls still lets other processes run


class PauseProbe(Probe):
    def install(self) -> None:
        self.wrap(time, "sleep", _sleep)


def _sleep(original: Callable[[float], None], seconds: float) -> None:
    is_pause = steps.finished and user_code.is_user_file(user_code.calling_frame().f_code.co_filename)
    original(min(seconds, _LONGEST_PAUSE) if is_pause else seconds)
