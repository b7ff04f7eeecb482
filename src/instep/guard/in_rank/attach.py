"""Attaches the guard's probes to one of the job's processes."""

import os
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

import wrapt

from instep.guard import events
from instep.guard.in_rank import branches, hints, markers, syntax
from instep.guard.in_rank.journal import report_failure
from instep.guard.ring import DIRECTORY_VARIABLE
from instep.instrument import main_script, source_rewriting
from instep.instrument.journal import shielded

if TYPE_CHECKING:
    from instep.guard.in_rank.membership import Membership

_attached = False
_membership: "Membership | None" = None


def attach() -> None:
    """Nothing is recorded until the process joins a process group. Torch is not imported here."""
    global _attached
    if _attached or DIRECTORY_VARIABLE not in os.environ:
        return
    _attached = True
    branches.install()
    source_rewriting.add_pass(source_rewriting.LAST, markers.rewrite, hints, syntax, events)
    main_script.take_over()
    wrapt.register_post_import_hook(_install, "torch")


def stopping() -> None:
    """instep is about to end this rank early, so its absence is no hang."""
    if _membership:
        _membership.stop()


@partial(shielded, on_failure=lambda error, _: report_failure(None, error))
def _install(torch: ModuleType) -> None:
    from instep.guard.in_rank.membership import Membership
    from instep.guard.in_rank.probe import GuardProbe

    global _membership
    guard = GuardProbe()
    guard.install()
    # This comes last: if a seam is missing no job is ever joined, and the guard's hooks stay idle.
    _membership = Membership(guard)
    _membership.install()
    main_script.on_error.append(_on_error)


def _on_error(error: BaseException) -> None:
    # After a clean end, threads and exit hooks may still issue collectives.
    if _membership and not (isinstance(error, SystemExit) and not error.code):
        _membership.end(error)
