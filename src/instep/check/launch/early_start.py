"""Warm parents that load torch before the script is known, while a command is still on its way to it."""

import os
from contextlib import ExitStack

from instep.check import sandbox
from instep.check.launch.fork_servers import Parents
from instep.check.launch.scratch import Scratch


class EarlyStart:
    """One session may use it. It can be closed more than once."""

    def __init__(self, allow_network: bool) -> None:
        with ExitStack() as cleanup:
            self.scratch = Scratch()
            cleanup.callback(self.scratch.close)
            variables = os.environ | sandbox.library_environment(allow_network)
            self.parents = Parents(self.scratch.directory, [], variables, [self.scratch.hold])
            cleanup.callback(self.parents.close)
            self.close = cleanup.pop_all().close

    def __enter__(self) -> "EarlyStart":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
