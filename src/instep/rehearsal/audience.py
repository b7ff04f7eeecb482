"""Who is told that CUDA exists: everyone except torch itself, which would crash, and instep's probes."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from instep.torch_internals import cuda_seams, patch


def is_told(frame: FrameType) -> bool:
    return _is_told(frame.f_globals.get("__name__") or "", frame.f_code.co_name)


@functools.cache
def _is_told(module: str, function: str) -> bool:
    package = module.partition(".")[0]
    if package == "torch":
        return module in cuda_seams.TOLD_MODULES and function not in cuda_seams.UNTOLD_FUNCTIONS
    return package != "instep" or module.startswith("instep.training")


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


def constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value
