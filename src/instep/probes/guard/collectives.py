"""Records each collective before it is issued, and each wait for an asynchronous one."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from instep.probes import usercode
from instep.probes.guard import branches, journal, seams
from instep.records import trace
from instep.records.trace import HOST, THREAD, Call, Channel, Origin, Unchecked
from instep.torch_internals import autograd, c10d, ddp

_PARK_SECONDS = 3.0
_MOST_CALLS = 20_000  # past these, calls are no longer told apart by their stacks
_MOST_PAIRS = 4096
_SIZELESS = {"all_to_all", "barrier", "monitored_barrier"}  # sizes may differ between members, or mean nothing
_BARRIERS = {"barrier", "monitored_barrier"}
_PARTS = {"/torch/distributed/fsdp/": "FSDP", "/torch/distributed/tensor/": "DTensor"}
_PLUMBING = ("/torch/_ops.py", "/torch/distributed/distributed_c10d.py", "/torch/distributed/c10d_logger.py")


@dataclass
class _Line:
    """A channel, and how many calls this rank has made on it."""

    channel: Channel
    issued: int = 0


@dataclass
class _State:
    lines: dict[tuple[Any, ...], _Line | None] = field(default_factory=dict)
    calls: dict[tuple[Any, ...], Call] = field(default_factory=dict)
    unchecked: set[int] = field(default_factory=set)
    made: dict[str, int] = field(default_factory=dict)  # how many groups have had each name
    # While Python holds a Work, torch hands the user that same object, which lets `wait` be traced to its call.
    latest_work: dist.Work | None = None
    works: "weakref.WeakKeyDictionary[dist.Work, int]" = field(default_factory=weakref.WeakKeyDictionary)
    buckets: dict[int, int] = field(default_factory=dict)  # by channel, the last of this backward pass
    buckets_of: int = -1
    estimating: bool = False


_state = _State()
_interning = threading.RLock()


def install() -> None:
    c10d.intercept(seams.probe(_on_collective))
    seams.before(c10d.WAIT_SEAM, _on_wait)
    seams.around(c10d.ESTIMATE_SEAM, _around_estimate)
    journal.on_change.append(_reset)


def position(group_name: str) -> int:
    """How many collectives this rank has issued on a group: a clock that its members share."""
    return sum(line.issued for key, line in list(_state.lines.items()) if line and key[:1] == (group_name,))


def note_setup(op: str, name: str, members: tuple[int, ...], blocks: bool) -> None:
    """Making a group is a wait for its members, on the backends that connect at once."""
    for key in [key for key in _state.lines if name in key[:2]]:
        del _state.lines[key]
    generation = _state.made[name] = _state.made.get(name, 0) + 1
    if blocks:
        identity = trace.key("setup", name, members, generation)
        line = _Line(Channel.of(identity, identity, members, pair=False, blocks_host=True))
        _issue(line, _call(line, (op, None, None, None, True, HOST), sys._getframe(1)), 0)


def _reset(_: journal.Journal | None) -> None:
    global _state
    _state = _State()


@contextmanager
def _around_estimate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Inductor does this while it compiles, which a rank with a warm cache does not."""
    with original(*args, **kwargs) as estimate:
        _state.estimating = True
        try:
            yield estimate
        finally:
            _state.estimating = False


def _on_collective(operator: c10d.Operator, args: tuple[Any, ...]) -> Any:
    _state.latest_work = None
    if _state.estimating:
        return None
    group = c10d.unbox_group(args[operator.group])
    tensors = [] if operator.payload is None else _flat(args[operator.payload])
    device = tensors[0].device if tensors else torch.device("cpu")
    line = _line(operator, args, group, device.type)
    if not line or line.channel.family in _state.unchecked:
        return None
    if reason := _why_uncountable(operator, tensors):
        return _uncheck(line.channel.family, reason)
    op = operator.name
    # A monitored barrier counts as no wait, since it ends by a timeout of its own.
    flag = operator.asynchronous
    synchronous = flag is not None and flag < len(args) and not args[flag]
    caller = sys._getframe(3).f_back or sys._getframe(3)  # on a device thread nothing is above the kernel
    shape = (
        op,
        tensors[0].dtype if tensors and op not in _BARRIERS else None,
        None if operator.root is None or line.channel.pair else line.channel.members[args[operator.root]],
        None if operator.reduce is None else c10d.reduce_op(args[operator.reduce], caller),
        synchronous,
        _lane(line.channel, device),
    )
    call = _call(line, shape, caller)
    body = _issue(line, call, 0 if op in _SIZELESS else sum(tensor.numel() for tensor in tensors))
    if call.origin == "bucket":
        _await_at_end_of_backward(line.channel.key, body)
    if not synchronous and caller.f_code.co_filename == c10d.PYTHON_API and call.origin != "bucket":
        return partial(_hold_work, body)
    return None


def _flat(payload: Any) -> list[torch.Tensor]:
    if not isinstance(payload, list):
        return [payload]
    return [tensor for inner in payload for tensor in inner] if payload and isinstance(payload[0], list) else payload


def _why_uncountable(operator: c10d.Operator, tensors: list[torch.Tensor]) -> str | None:
    if operator.name == "recv_any":
        return "sends and receives of a group in which a rank receives from any source"
    if operator.payload is None:
        return f"a group that uses `{operator.name}`, which this instep does not know"
    if tensors and c10d.is_capturing(tensors[0]):
        return "a group whose collectives are replayed from a CUDA graph"
    if operator.tag is not None and len(_state.lines) > _MOST_PAIRS:
        return f"sends and receives with more than {_MOST_PAIRS} different peers and tags"
    return None


def _uncheck(family: int, reason: str) -> None:
    if family not in _state.unchecked and journal.current:
        _state.unchecked.add(family)
        journal.current.log(Unchecked(family, reason))


def _line(operator: c10d.Operator, args: tuple[Any, ...], group: dist.ProcessGroup, device_type: str) -> _Line | None:
    """A group has a backend for each kind of device, and each keeps an order of its own."""
    key = (group.group_name, device_type)
    if key not in _state.lines:
        _state.lines[key] = _group_line(group, device_type)
    whole = _state.lines[key]
    if operator.tag is None or not whole:
        return whole
    family = whole.channel.key ^ 1
    if operator.root is None or family in _state.unchecked:
        return _Line(Channel.of(family, family, (), pair=True, blocks_host=True))
    ends = whole.channel.members[group.rank()], whole.channel.members[args[operator.root]]
    ends = ends if operator.name == "send" else ends[::-1]
    pair = ("pair", *key, ends, args[operator.tag] if whole.channel.blocks_host else 0)  # NCCL ignores tags
    if pair not in _state.lines and ends[0] != ends[1]:
        identity = trace.key(family, pair[3:])
        _state.lines[pair] = _Line(Channel.of(identity, family, ends, pair=True, blocks_host=whole.channel.blocks_host))
    return _state.lines.get(pair)


def _group_line(group: dist.ProcessGroup, device_type: str) -> _Line | None:
    members = c10d.members(group)
    if members is None:
        _uncheck(0, "a process group that was not made through torch.distributed")
        return None
    backend = c10d.backend_name(group, device_type)
    if len(members) == 1 or not backend or backend in c10d.PRETEND_BACKENDS:
        return None
    generation = _state.made.get(group.group_name)
    identity = trace.key(members, backend, (group.group_name, generation) if generation else c10d.ordinal(group))
    # Gloo serves the CPU and CUDA in one order.
    twins = (line for line in list(_state.lines.values()) if line and line.channel.key == identity)
    channel = Channel.of(identity, identity, members, pair=False, blocks_host=backend in c10d.HOST_BLOCKING)
    return next(twins, _Line(channel))


def _lane(channel: Channel, device: torch.device) -> str:
    if journal.current and threading.get_ident() != journal.current.thread and not autograd.in_backward():
        return THREAD
    return HOST if channel.blocks_host else trace.stream_lane(c10d.current_stream(device))


def _call(line: _Line, shape: tuple[Any, ...], caller: FrameType) -> Call:
    """The description of this call from this stack, logged when it is first seen."""
    stack: list[int] = []
    frame: FrameType | None = caller
    while frame:
        stack += id(frame.f_code), frame.f_lasti
        frame = frame.f_back
    node = autograd.running_node() if autograd.in_backward() else None
    key = (line.channel.key, shape, node, hash(tuple(stack)) if len(_state.calls) < _MOST_CALLS else None)
    if call := _state.calls.get(key):
        return call
    with _interning:
        call = _describe(line.channel, shape, caller, node, with_stack=key[-1] is not None)
        assert journal.current
        journal.current.log(call)
        _state.calls[(*key, call.number) if key in _state.calls else key] = call
    return call


def _describe(channel: Channel, shape: tuple[Any, ...], caller: FrameType, node: str | None, with_stack: bool) -> Call:
    op, dtype, root, reduce, synchronous, lane = shape
    dtype = str(dtype or "").removeprefix("torch.")
    stack = usercode.user_stack(caller) if with_stack else ()
    if node is not None and journal.current and threading.get_ident() != journal.current.thread:
        # On a GPU, backward has a thread of its own, and the user's call to it is on the main thread.
        stack += usercode.user_stack(sys._current_frames()[journal.current.thread])
    origin, via = _origin(op, caller, node)
    unseen = not channel.pair and origin != "bucket" and caller.f_code.co_filename != c10d.PYTHON_API
    signature = trace.key("pair" if channel.pair else op, dtype, root, reduce, bits=63 - trace.SIZE_BITS)
    loops = tuple(code for place in stack for code in branches.loops_around(place.file, place.line))
    return Call(
        len(_state.calls),
        channel,
        op,
        dtype,
        root,
        "" if reduce is None else c10d.REDUCE_OPS.get(reduce, str(reduce)),
        synchronous or (unseen and origin == "wrapper"),
        unseen,
        lane,
        origin,
        via,
        stack,
        signature << trace.SIZE_BITS,
        loops,
    )


def _origin(op: str, caller: FrameType, node: str | None) -> tuple[Origin, str]:
    if op in ("init_process_group", "new_group"):
        return "setup", ""
    library = []
    for frame in usercode.frames(caller):
        file = frame.f_code.co_filename
        if usercode.is_user_file(file):
            break
        if not usercode.is_own_file(file) and not file.endswith(_PLUMBING):
            library.append(frame)
    files = [frame.f_code.co_filename for frame in library]
    part = next((name for folder, name in _PARTS.items() if any(folder in file for file in files)), "")
    if node is not None:
        is_bucket = node.endswith("AccumulateGrad") and not part
        return ("bucket", "") if is_bucket else ("backward", part or node.rpartition("::")[2])
    if ddp.SOURCE_FILE in files[:3]:
        return "wrapper", "DDP"
    named = (frame.f_code.co_qualname for frame in library if "<" not in frame.f_code.co_qualname)
    return "user", part or next((name for name in named if "." in name), "")


def _issue(line: _Line, call: Call, size: int) -> int:
    opened = journal.current
    assert opened
    index = line.issued
    line.issued = index + 1
    body = call.number << trace.INDEX_BITS | index
    opened.ring.append(trace.ISSUE | body, size)
    # Gloo aborts the process when sizes differ, which would leave the user with no explanation.
    agrees = call.channel.pair or opened.gate.agrees(call.channel.key ^ opened.job, index, call.signature | size)
    if not agrees or opened.gate.closed:
        opened.linger(_PARK_SECONDS)
    return body


@seams.probe
def _hold_work(body: int, boxed: Any) -> None:
    if boxed is not None and (work := c10d.unbox_work(boxed)) is not None:
        _state.latest_work = work
        _state.works[work] = body


def _on_wait(work: dist.Work, *timeout: object, **named_timeout: object) -> None:
    body = _state.works.pop(work, None)
    if work is _state.latest_work:
        _state.latest_work = None
    opened = journal.current
    # A wait with a timeout of its own is one that the script expects to end.
    if body is not None and opened and threading.get_ident() == opened.thread and not (timeout or named_timeout):
        opened.ring.append(trace.WAIT | body, c10d.waiting_stream())


def _await_at_end_of_backward(channel: int, body: int) -> None:
    if _state.buckets_of != autograd.backward_id():
        _state.buckets_of, _state.buckets = autograd.backward_id(), {}
        autograd.at_end_of_backward(_on_end_of_backward)
    _state.buckets[channel] = body


@seams.probe
def _on_end_of_backward() -> None:
    assert journal.current
    for body in _state.buckets.values():
        journal.current.ring.append(trace.WAIT | body, c10d.waiting_stream())
