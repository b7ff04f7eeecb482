"""Names for calls that are the same in every launch, on any number of ranks."""

import sys
from types import CodeType, FrameType

from xxhash import xxh3_64_hexdigest

from instep.instrument import user_code
from instep.torch_compat import zero

_WRAPPERS = "deepspeed.", *(f"torch.distributed.{name}" for name in ("distributed_c10d", "fsdp", "checkpoint"))


class CallSites:
    def __init__(self) -> None:
        self._setup: set[tuple[int, CodeType]] = set()

    def mark_setup(self) -> None:
        """Call this where the script sets up. What called that may be `mp.spawn` for N ranks and `main()` for one."""
        if not self._setup:
            self._setup.update((id(frame), frame.f_code) for frame in user_code.frames())

    def user_frames(self) -> list[FrameType]:
        """Innermost first, as far as the frame that set up the training, or the loader that is collating."""
        found = []
        for frame in user_code.frames(sys._getframe(1)):
            code = frame.f_code
            if user_code.is_user_file(code.co_filename):
                found.append(frame)
                if not self._setup or (id(frame), code) in self._setup:
                    break
            elif code.co_name == "_collate" and user_code.is_own_file(code.co_filename):
                break
        return found

    def of_operation(self, operation: str) -> str:
        return name(operation, [caller(), *self.user_frames()])


def caller() -> FrameType:
    """The frame that called torch: the user's or a library's, and not one that only passes the call on to a mode."""
    frame = user_code.calling_frame()
    while frame.f_back and "torch_function" in frame.f_code.co_name:
        frame = user_code.calling_frame(frame.f_back)
    return frame


def is_sharding() -> bool:
    """Whether ZeRO is gathering or partitioning, which is no part of the script's arithmetic."""
    return any(home.startswith(zero.SHARDING_MODULES) and home != zero.LINEAR_MODULE for home in _libraries())


def is_in_wrapper() -> bool:
    """Whether a distributed library is working on tensors of its own, such as a pickled object's bytes."""
    return any(home.startswith(_WRAPPERS) for home in _libraries())


def name(what: str, frames: list[FrameType]) -> str:
    """By the text's position: the guard compiles some lines twice, and runs either copy."""
    calls = [(place.function, place.line, place.columns) for place in map(user_code.place_of, frames)]
    return f"{what}:{xxh3_64_hexdigest(repr(calls).encode())}"


def _libraries() -> list[str]:
    """The modules that are running between here and the user's code."""
    return [frame.f_globals.get("__name__") or "" for frame in user_code.library_frames(sys._getframe(1))]
