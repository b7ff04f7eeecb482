"""Describes a collective and what issued it, once for each stack that it comes from."""

import sys
import threading
from types import FrameType
from typing import Any

import msgspec
import torch

from instep.guard import events
from instep.guard.events import HOST, THREAD, Channel, Collective, Origin
from instep.guard.in_rank import branches
from instep.guard.in_rank.backward import BackwardRecorder
from instep.guard.in_rank.journal import RankJournal
from instep.instrument import user_code
from instep.torch_compat import autograd, c10d, ddp

_MOST_CALLS = 20_000  # past these, calls are no longer told apart by their stacks
_PARTS = {"/torch/distributed/fsdp/": "FSDP", "/torch/distributed/tensor/": "DTensor"}
_PLUMBING = ("/torch/_ops.py", "/torch/distributed/distributed_c10d.py", "/torch/distributed/c10d_logger.py")


class Arguments(msgspec.Struct, frozen=True):
    op: str
    dtype: torch.dtype | None = None
    root: int | None = None
    reduce: int | None = None
    synchronous: bool = True
    lane: str = HOST


class CallDescriber:
    def __init__(self, journal: RankJournal, backward: BackwardRecorder) -> None:
        self.script_switches_streams = False
        self._journal, self._backward = journal, backward
        self._known: dict[tuple[Any, ...], Collective] = {}
        self._lock = threading.RLock()
        self._backward_stack = -1, 0  # a backward pass, and the hash of the stack that began it

    def describe(
        self, channel: Channel, arguments: Arguments, caller: FrameType | None, node: str | None
    ) -> Collective:
        """There is no caller if C++ issued the call on a thread of its own, and no `node` outside backward."""
        stack = _hash_of_stack(caller)
        if node is not None:
            backward_id = autograd.backward_id()
            if self._backward_stack[0] != backward_id:
                self._backward_stack = backward_id, _hash_of_stack(self._caller_of_backward())
            stack ^= self._backward_stack[1]
        key = channel.key, arguments, node, stack if len(self._known) < _MOST_CALLS else None
        if call := self._known.get(key):
            return call
        with self._lock:
            call = self._new(channel, arguments, caller, node, with_stack=key[-1] is not None)
            self._journal.log(call)
            self._known[(*key, call.number) if key in self._known else key] = call
        if call.origin == "user" and not call.via and call.lane not in (HOST, THREAD, events.DEFAULT_STREAM):
            self.script_switches_streams = True
        return call

    def _caller_of_backward(self) -> FrameType | None:
        """On a GPU, backward has a thread of its own, and the user's call to it is on another."""
        thread = self._backward.calling_thread
        return None if thread == threading.get_ident() else sys._current_frames().get(thread)

    def _new(
        self, channel: Channel, arguments: Arguments, caller: FrameType | None, node: str | None, with_stack: bool
    ) -> Collective:
        op, dtype, root, reduce, synchronous, lane = msgspec.structs.astuple(arguments)
        dtype_name = str(dtype or "").removeprefix("torch.")
        tops = [caller, self._caller_of_backward() if node is not None else None] if with_stack else []
        stack = tuple(place for top in tops if top for place in user_code.user_stack(top))
        library = user_code.library_frames(caller)
        origin, via = _origin(op, library, node)
        unseen = not channel.pair and origin != "bucket" and not is_python_api(caller)
        signature = events.key("pair" if channel.pair else op, dtype_name, root, reduce, bits=63 - events.SIZE_BITS)
        return Collective(
            number=len(self._known),
            channel=channel,
            op=op,
            dtype=dtype_name,
            root=root,
            reduce="" if reduce is None else c10d.REDUCE_OPS.get(reduce, str(reduce)),
            synchronous=synchronous or (unseen and origin == "wrapper"),
            awaited=unseen,
            lane=lane,
            origin=origin,
            via=via,
            stack=stack,
            signature=signature << events.SIZE_BITS,
            loops=tuple(code for place in stack for code in branches.loops_around(place.file, place.line)),
            carries_objects=any(map(c10d.sends_objects, library)),
        )


def is_python_api(caller: FrameType | None) -> bool:
    return caller is not None and caller.f_code.co_filename == c10d.PYTHON_API


def _hash_of_stack(frame: FrameType | None) -> int:
    stack: list[object] = []
    while frame:
        code = frame.f_code
        stack += code.co_filename, code.co_firstlineno, frame.f_lasti
        frame = frame.f_back
    return hash(tuple(stack))


def _origin(op: str, library: list[FrameType], node: str | None) -> tuple[Origin, str]:
    if op in ("init_process_group", "new_group"):
        return "setup", ""
    codes = [frame.f_code for frame in library if not frame.f_code.co_filename.endswith(_PLUMBING)]
    files = [code.co_filename for code in codes]
    part = next((name for folder, name in _PARTS.items() if any(folder in file for file in files)), "")
    if node is not None:
        is_bucket = autograd.accumulates_gradient(node) and not part
        return ("bucket", "") if is_bucket else ("backward", part or node.rpartition("::")[2])
    if ddp.SOURCE_FILE in files[:3]:
        return "wrapper", "DDP"
    named = (code.co_qualname for code in codes if "<" not in code.co_qualname)
    return "user", part or next((name for name in named if "." in name), "")
