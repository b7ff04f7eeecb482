"""Tracebacks with the frames that instep's patches hide from the script, for a crash that may be instep's own."""

import traceback
from types import TracebackType

from instep.torch_compat import patch

_HIDDEN = "_instep_hidden_frames"  # on an exception; plain values, since a script may pickle it


def install() -> None:
    patch.before_hiding.append(_note)


def _note(error: BaseException, kept: TracebackType | None) -> None:
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    below = sum(1 for _ in traceback.walk_tb(kept))
    hidden = [(code.co_filename.removesuffix(patch.SKIPPED), line, code.co_name) for code, line in frames]
    vars(error).setdefault(_HIDDEN, []).append((below, hidden[: len(hidden) - below]))


def format_exception(error: BaseException) -> str:
    described = traceback.TracebackException.from_exception(error)
    _put_back(described, error)
    return "".join(described.format())


def _put_back(described: traceback.TracebackException | None, error: BaseException | None) -> None:
    if described is None or error is None:
        return
    added = 0
    for below, hidden in vars(error).get(_HIDDEN, []):  # the innermost first
        place = max(len(described.stack) - below - added, 0)
        described.stack[place:place] = [traceback.FrameSummary(*each) for each in hidden]
        added += len(hidden)
    _put_back(described.__cause__, error.__cause__)
    _put_back(described.__context__, error.__context__)
