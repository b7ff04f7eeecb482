"""This process's file of `check` events, and its lineage: its place among the processes that the script starts."""

import os
from pathlib import Path

from instep.check import events
from instep.instrument.journal import Journal

_journal = Journal(events.ProbeFailed)
write, once, fail, paused, shielded = _journal.write, _journal.once, _journal.fail, _journal.paused, _journal.shielded


class Lineage:
    """A name such as "0/2/1", which is the same for the same process in every launch."""

    def __init__(self) -> None:
        self.name = ""
        self._children = 0
        self._is_forking_aside = False
        self._child = ""  # the name of the process that is being forked

    def begin(self, name: str) -> None:
        self.name = name
        os.register_at_fork(before=self._before_fork, after_in_child=self._in_child)

    def next_child(self) -> str:
        """The name of the next process that this one starts."""
        self._children += 1
        return f"{self.name}/{self._children - 1}"

    def fork_aside(self) -> int:
        """Fork without changing the names of later children, which must be the same in launches that do not."""
        self._is_forking_aside = True
        try:
            return os.fork()
        finally:
            self._is_forking_aside = False

    def _before_fork(self) -> None:
        self._child = f"{self.name}/aside" if self._is_forking_aside else self.next_child()

    def _in_child(self) -> None:
        self._children, self.name = 0, self._child


lineage = Lineage()


def begin(directory: Path, name: str, rank: int | None) -> None:
    pid = os.getpid()
    lineage.begin(name)
    _journal.start(
        lambda: directory / f"{os.getpid()}-{len(lineage.name)}{events.SUFFIX}",
        lambda: events.Born(lineage.name, rank if os.getpid() == pid else None),
    )
    _journal.open()
