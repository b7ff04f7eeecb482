"""The one way in which instep replaces an attribute of torch or of another library."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, TracebackType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
Undo = Callable[[], None]
SKIPPED = " (importlib._bootstrap)"
_ABSENT = object()

# Each is given an exception and the entry at which its traceback is about to begin.
before_hiding: list[Callable[[BaseException, TracebackType | None], None]] = []


def replace(owner: Any, name: str, value: Any) -> Undo:
    """Set an attribute that must already exist, so that a name that has moved fails here and not silently."""
    inspect.getattr_static(owner, name)
    own = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    return lambda: delattr(owner, name) if own is _ABSENT else setattr(owner, name, own)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> Undo:
    """Route calls of a function or method through `around(original, *args, **kwargs)`.

    The wrapper pickles by name like the original, and its frames are in no traceback and count in no `stacklevel`.
    If it is undone while a later patch lies over it, it stays and passes calls on.
    """
    original = getattr(owner, name)
    skipped_by_warnings(around)

    @functools.wraps(original)
    @skipped_by_warnings
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return around(original, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    restore = replace(owner, name, wrapper)

    def undo() -> None:
        nonlocal around
        around = operator.call
        if vars(owner).get(name) is wrapper:
            restore()

    return undo


def remember(module: str, name: str) -> list[Undo]:
    """Cache the results of a function, where that module calls it. This only saves time, so it need not be there."""
    function = getattr(owner := sys.modules.get(module), name, None)
    return [replace(owner, name, functools.cache(function))] if function else []


def skipped_by_warnings(function: F) -> F:
    """`warnings` and `logging` pass over frames of the import system, which they know by these words in a file name."""
    plain = getattr(function, "__func__", function)
    if isinstance(plain, FunctionType) and not plain.__code__.co_filename.endswith(SKIPPED):
        plain.__code__ = _renamed(plain.__code__)
    return function


@functools.cache
def _renamed(code: CodeType) -> CodeType:
    return code.replace(co_filename=code.co_filename + SKIPPED)


def hide_own_frames(error: BaseException) -> None:
    """Cut instep's frames from the top of a traceback. Follow it with a bare `raise`, which adds none."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__", "").startswith("instep."):
        entry = entry.tb_next
    for listener in before_hiding:
        listener(error, entry)
    error.__traceback__ = entry
