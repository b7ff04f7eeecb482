"""Which callers see that CUDA exists: everyone except torch itself, which would crash, and instep's probes."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from instep.torch_compat import cuda_seams, patch


def sees_cuda(frame: FrameType) -> bool:
    return _sees_cuda(frame.f_globals.get("__name__") or "", frame.f_code.co_name)


@functools.cache
def _sees_cuda(module: str, function: str) -> bool:
    package = module.partition(".")[0]
    if package == "torch":
        sees = module in cuda_seams.MODULES_THAT_SEE_CUDA or function in cuda_seams.FUNCTIONS_THAT_SEE_CUDA
        return sees and function not in cuda_seams.FUNCTIONS_THAT_SEE_CPU
    if module.startswith("deepspeed.ops.op_builder"):  # it would look for CUDA's compiler
        return False
    return package != "instep" or module.startswith(("instep.library", "instep.exact"))


def caller_sees_cuda() -> bool:
    """Judges the nearest frame outside instep, for code that is reached through wrappers and modes."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("instep.") and not sees_cuda(frame):
        frame = frame.f_back
    return sees_cuda(frame)


def replace_per_caller(
    owner: Any, name: str, on_cuda: Callable[..., Any], on_cpu: Callable[..., Any] | None = None
) -> None:
    """Replace a function by `on_cuda` for the script and its libraries; others get `on_cpu`, or the original."""
    original = getattr(owner, name)
    others = on_cpu or original

    @functools.wraps(original)
    def answer(*args: Any, **kwargs: Any) -> Any:
        return (on_cuda if sees_cuda(sys._getframe(1)) else others)(*args, **kwargs)

    patch.replace(owner, name, answer)


def replace_attribute_per_caller(owner: type, name: str, on_cuda: Callable[[Any, Any], Any]) -> None:
    """The script reads `on_cuda(instance, value)` in place of an attribute or a property of a class's instances."""
    inherited = vars(owner).get(name)

    def read(instance: Any) -> Any:
        if inherited is None and name not in vars(instance):
            raise AttributeError(name)
        value = vars(instance)[name] if inherited is None else inherited.__get__(instance)
        return on_cuda(instance, value) if sees_cuda(sys._getframe(1)) else value

    setattr(owner, name, property(read, lambda instance, value: vars(instance).__setitem__(name, value)))


def constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value
