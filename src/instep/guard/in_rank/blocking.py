"""Tells, from another thread, whether the main one is blocked, and whether on the device."""

import ctypes
import dis
import time
from types import FrameType

# A stream that holds up its host for this long, with a call at its head that no peer has answered, is not merely slow.
STALL_SECONDS = 5.0

_TRUTH_TESTS = "POP_JUMP", "JUMP_IF", "UNARY_NOT", "TO_BOOL"
_CALLS = {"PRECALL", "CALL", "CALL_KW"}
_LOADS = {"LOAD_METHOD", "LOAD_ATTR", "LOAD_SUPER_ATTR", "LOAD_GLOBAL", "LOAD_NAME"}
_READ_VALUES = {"item", "tolist", "nonzero", "bool", "float", "int"}
_COPY = {"cpu", "cuda", "to", "tensor"}
_SYNCHRONIZE = {"synchronize", "_cuda_synchronize", "_accelerator_synchronizeDevice"}

_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_CLEAR_SET = ctypes.cast(ctypes.pythonapi.PySet_Clear, ctypes.c_void_p)


class StallDetector:
    """Leaves a call for the main thread, which Python makes as soon as that thread runs Python code again."""

    def __init__(self) -> None:
        self._asked_at: set[float] = set()  # the call empties it, so this object must never be freed

    def is_stalled(self) -> bool:
        """Whether the main thread has been inside one call to native code since an earlier look, long enough ago."""
        for asked_at in list(self._asked_at):
            return time.monotonic() - asked_at > STALL_SECONDS
        self._asked_at.add(time.monotonic())
        if _add_pending_call(_CLEAR_SET, self._asked_at):
            self._asked_at.clear()
        return False


def can_wait_for_device(frame: FrameType) -> bool:
    """Whether the instruction that the frame stands at reads a tensor's value, copies one, or synchronizes."""
    done = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    if done[-1].opname.startswith(_TRUTH_TESTS):
        return True
    return done[-1].opname in _CALLS and _callee(done) in _READ_VALUES | _COPY | _SYNCHRONIZE


def _callee(done: list[dis.Instruction]) -> str | None:
    """The name under which the last instruction's function was loaded: what is on the stack below its arguments."""
    call = done.pop()
    if done[-1].opname == "PRECALL":
        done.pop()
    above = (call.arg or 0) + (call.opname == "CALL_KW")
    for each in reversed(done):
        if each.opcode in dis.hasjrel:  # with a branch among the arguments, the sum below means nothing
            return None
        if above:
            above -= dis.stack_effect(each.opcode, each.arg)
        elif each.opname not in ("PUSH_NULL", "EXTENDED_ARG"):
            return each.argval if each.opname in _LOADS else None
    return None
