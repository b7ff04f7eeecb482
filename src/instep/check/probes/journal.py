"""This process's file of `check` events, and its lineage: its place among the processes that the script starts."""

import os
from pathlib import Path

from instep.check import events
from instep.instrument.journal import Journal

_journal = Journal(events.ProbeFailed)
write, once, fail, paused, shielded = _journal.write, _journal.once, _journal.fail, _journal.paused, _journal.shielded

lineage = ""

_children = 0
_is_forking_aside = False
_child = ""  # the lineage of the process that is being forked


def begin(directory: Path, name: str, rank: int | None) -> None:
    global lineage
    lineage, pid = name, os.getpid()
    _journal.start(
        lambda: directory / f"{os.getpid()}-{len(lineage)}{events.SUFFIX}",
        lambda: events.Born(lineage, rank if os.getpid() == pid else None),
    )
    _journal.open()
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def next_child() -> str:
    """The lineage of the next process that this one starts."""
    global _children
    _children += 1
    return f"{lineage}/{_children - 1}"


def fork_aside() -> int:
    """Fork without changing the lineage of later children, which must be the same in launches that do not."""
    global _is_forking_aside
    _is_forking_aside = True
    try:
        return os.fork()
    finally:
        _is_forking_aside = False


def _before_fork() -> None:
    global _child
    _child = f"{lineage}/aside" if _is_forking_aside else next_child()


def _in_child() -> None:
    global _children, lineage
    _children, lineage = 0, _child
