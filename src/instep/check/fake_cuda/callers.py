"""Who is told that CUDA exists: everyone except torch itself, which would crash, and instep's probes."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from instep.torch_compat import cuda_seams, patch


def is_told(frame: FrameType) -> bool:
    return _is_told(frame.f_globals.get("__name__") or "", frame.f_code.co_name)


@functools.cache
def _is_told(module: str, function: str) -> bool:
    package = module.partition(".")[0]
    if package == "torch":
        told = module in cuda_seams.TOLD_MODULES or function in cuda_seams.TOLD_FUNCTIONS
        return told and function not in cuda_seams.UNTOLD_FUNCTIONS
    return package != "instep" or module.startswith(("instep.library", "instep.exact"))


def caller_is_told() -> bool:
    """Judges the nearest frame outside instep, for code that is reached through wrappers and modes."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("instep.") and not is_told(frame):
        frame = frame.f_back
    return is_told(frame)


def two_faced(owner: Any, name: str, told: Callable[..., Any], untold: Callable[..., Any] | None = None) -> None:
    """Replace a function by `told` for the script and its libraries. The others get `untold`, or the original."""
    original = getattr(owner, name)
    others = untold or original

    @functools.wraps(original)
    def answer(*args: Any, **kwargs: Any) -> Any:
        return (told if is_told(sys._getframe(1)) else others)(*args, **kwargs)

    patch.replace(owner, name, answer)


def two_faced_attribute(owner: type, name: str, told: Callable[[Any, Any], Any]) -> None:
    """The script reads `told(instance, value)` in place of an attribute or a property of a class's instances."""
    inherited = vars(owner).get(name)

    def read(instance: Any) -> Any:
        if inherited is None and name not in vars(instance):
            raise AttributeError(name)
        value = vars(instance)[name] if inherited is None else inherited.__get__(instance)
        return told(instance, value) if is_told(sys._getframe(1)) else value

    setattr(owner, name, property(read, lambda instance, value: vars(instance).__setitem__(name, value)))


def constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value
