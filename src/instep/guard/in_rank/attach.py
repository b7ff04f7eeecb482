"""Attaches the guard's probes to one of the job's processes."""

import os
from types import ModuleType

import wrapt

from instep.guard import events
from instep.guard.in_rank import branches, hints, journal, markers
from instep.guard.ring import DIRECTORY_VARIABLE
from instep.instrument import main_script, source_rewriting

_attached = False


def attach() -> None:
    """Nothing is recorded until the process joins a process group. Torch is not imported here."""
    global _attached
    if _attached or DIRECTORY_VARIABLE not in os.environ:
        return
    _attached = True
    branches.install()
    source_rewriting.add_pass(source_rewriting.LAST, markers.rewrite, hints, events)
    main_script.take_over()
    wrapt.register_post_import_hook(_install, "torch")


def stopping() -> None:
    """instep is about to end this rank early, so its absence is no hang."""
    if journal.current:
        from instep.guard.in_rank import membership

        membership.stop()


@journal.shielded
def _install(torch: ModuleType) -> None:
    from instep.guard.in_rank import backward, collectives, compiled, membership, replicas, wrappers

    branches.connect()
    # Membership comes last: if a seam is missing the journal never opens, and the other probes stay idle.
    for probe in (collectives, backward, compiled, wrappers, replicas, membership):
        probe.install()
    main_script.on_error.append(_on_error)


def _on_error(error: BaseException) -> None:
    # After a clean end, threads and exit hooks may still issue collectives.
    if journal.current and not (isinstance(error, SystemExit) and not error.code):
        from instep.guard.in_rank import membership

        membership.end(error)
