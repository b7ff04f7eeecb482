"""The one way in which instep replaces an attribute of torch or of another library."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Undo = Callable[[], None]
_ABSENT = object()


def replace(owner: Any, name: str, value: Any) -> Undo:
    """Set an attribute that must already exist, so that a name that has moved fails here and not silently."""
    inspect.getattr_static(owner, name)
    own = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    return lambda: delattr(owner, name) if own is _ABSENT else setattr(owner, name, own)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> Undo:
    """Route calls of a function or method through `around(original, *args, **kwargs)`.

    The wrapper pickles by name like the original, and cuts its own frames from tracebacks.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return around(original, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    return replace(owner, name, wrapper)


def hide_own_frames(error: BaseException) -> None:
    """Cut instep's frames from the top of a traceback. Follow it with a bare `raise`, which adds none."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__", "").startswith("instep."):
        entry = entry.tb_next
    error.__traceback__ = entry
