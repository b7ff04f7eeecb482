"""NCCL's way of running collectives, with gloo to move the bytes."""

import atexit
import os
import threading
import warnings
import zlib
from collections import deque

import torch
import torch.distributed as dist
from support.gpu_like import streams
from torch._C._distributed_c10d import _create_work_from_future
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves

from instep.check.fake_cuda import groups
from instep.torch_compat import patch

_POINT_TO_POINT = {"send", "recv_"}
_RAGGED = {"alltoall_", "alltoall_base_", "gather_", "scatter_", "barrier"}
_library = torch.library.Library("c10d", "IMPL")


class Options:
    runs_ahead = False  # floating-point values are no longer exchanged, so that no operation makes the host wait
    buffers_sends = False  # as for small messages; a large one is not sent until it is received


class Communicator:
    def __init__(self):
        self.stream, self.peers = streams.Stream(), {}
        self.is_started = False
        self.coalesced = None  # the calls since `_start_coalescing`


_communicators = {}  # by the name of a group that is NCCL's
_unfinished = {}  # by Work
# Gloo frees a Work under a lock and takes the GIL, while `call_boxed` may hold the GIL and want the lock.
_kept = deque(maxlen=64)


def _hang():
    threading.Event().wait()


def _run(starts):
    """Start some transfers together and wait for them. NCCL notices no peer that has left, and aborts on a timeout."""
    try:
        for work in [start() for start in starts]:
            if work:
                _kept.append(work)
                work.wait()
    except RuntimeError as error:
        if "Timed out" in str(error) or "timed out" in str(error):
            os.abort()
        _hang()


def _enqueue(stream, starts, tensors):
    if stream is not streams.current_stream():
        stream.wait_stream(streams.current_stream())
    stream.put(lambda: _run(starts))
    event = stream.record_event()
    if not Options.runs_ahead or not all(each.is_floating_point() for each in tensors):
        streams.keep_busy(tensors, event)
    return event


def _work(result, event):
    future = torch.futures.Future()
    future.set_result(result)
    work = _create_work_from_future(future)
    for finished in [each for each, (done, _) in list(_unfinished.items()) if done.done.is_set()]:
        _unfinished.pop(finished, None)
    if event:
        _unfinished[work] = event, False
    return work


def _match(group, name, tensors):
    """NCCL pairs calls by their order alone, and does not tell if they differ."""
    sizes = () if name in _RAGGED else (tensors[0].dtype, sum(each.numel() for each in tensors))
    mine = torch.tensor([zlib.crc32(repr((name, sizes)).encode())])
    everyone = [torch.empty_like(mine) for _ in range(group.size())]
    _kept.append(work := group._get_backend(torch.device("cpu")).allgather([everyone], [mine]))
    work.wait()
    if any(each != mine for each in everyone):
        _hang()


def _kernel(name, operator):
    stock = torch.library.get_kernel(operator, "CPU")
    schema = operator._schema
    names = [each.name for each in schema.arguments]

    def kernel(keys, *args):
        given = {each.name: each.default_value for each in schema.arguments} | dict(zip(names, args, strict=False))
        group = dist.ProcessGroup.unbox(given["process_group"])
        if not (communicator := _communicators.get(group.group_name)):
            _kept.append(boxed := stock.call_boxed(keys, *args))
            return boxed
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        outputs, result = tree_leaves(args[0]), args[0]
        if name == "broadcast_" and given["root_rank"] == group.rank():  # nothing has to wait for what it only reads
            tensors = [each.clone() for each in tensors]
            args = tensors, *args[1:]

        def start():
            if name not in _POINT_TO_POINT:
                _match(group, name, tensors)
                if Options.runs_ahead and tensors[0].is_floating_point():
                    return None
            arguments = [0 if each == "tag" else value for each, value in zip(names, args, strict=False)]
            if name == "send" and Options.buffers_sends:
                arguments[0] = [each.clone() for each in arguments[0]]
            with torch.inference_mode():
                boxed = stock.call_boxed(keys, *arguments)
            work = dist.Work.unbox(boxed[-1] if isinstance(boxed, tuple) else boxed)
            if name == "send" and Options.buffers_sends:
                return communicator.peers.setdefault("buffered", []).append(work)
            return work

        work = _issue(communicator, name, given, start, tensors, outputs).boxed()
        return work if len(schema.returns) == 1 else (result, work)

    return kernel


def _issue(communicator, name, given, start, tensors, outputs):
    if communicator.coalesced is not None:
        communicator.coalesced.append((start, tensors))
        return _work(outputs, None)
    if name not in _POINT_TO_POINT and name not in _RAGGED and not any(each.numel() for each in tensors):
        return _work(outputs, None)
    synchronous = not given.get("async_op", True)
    stream = streams.current_stream() if synchronous else communicator.stream
    if name in _POINT_TO_POINT:
        peer = name, given.get("dst", given.get("src"))  # each direction apart, so only a wait orders them
        stream = communicator.peers.get(peer) or communicator.peers.setdefault(peer, streams.Stream())
    elif synchronous:
        stream.wait_stream(communicator.stream)  # one communicator runs its calls in order
    event = _enqueue(stream, [start], tensors)
    if synchronous:
        communicator.stream.wait_event(event)
    is_first = name not in _POINT_TO_POINT and not communicator.is_started
    if is_first or (synchronous and name == "barrier"):  # the first call sets up the communicator with all members
        communicator.is_started = True
        event.done.wait()
    work = _work(outputs, None if synchronous else event)
    if name == "barrier" and not synchronous:
        _unfinished[work] = event, True
    return work


def _wait(original, work, *timeout, **named_timeout):
    event, blocks_host = _unfinished.get(work, (None, False))
    if event:
        streams.current_stream().wait_event(event)
        if blocks_host or timeout or named_timeout:
            event.done.wait()
    return original(work, *timeout, **named_timeout)


def _start_coalescing(group, device):
    _communicators[group.group_name].coalesced = []


def _end_coalescing(group, device):
    communicator = _communicators[group.group_name]
    calls, communicator.coalesced = communicator.coalesced, None
    tensors = [tensor for _, each in calls for tensor in each]
    return _work(tensors, _enqueue(communicator.stream, [start for start, _ in calls], tensors))


def _new_group(original, *args, **kwargs):
    """Beside a default group of NCCL's, one that asks for gloo gets it."""
    asks_for_gloo = dist.is_initialized() and groups.replaces_nccl(None) and "nccl" not in args[3]
    group, store = original(*args, **kwargs)
    if isinstance(group, dist.ProcessGroup):
        _communicators.pop(group.group_name, None)
        if not asks_for_gloo:
            _communicators[group.group_name] = Communicator()
            distributed_c10d._world.pg_backend_config[group] = "cpu:nccl"
    return group, store


def _destroy(original, *args, **kwargs):
    streams.synchronize()
    return original(*args, **kwargs)


def install():
    atexit.register(streams.synchronize)
    with warnings.catch_warnings(action="ignore"):
        for full_name in torch._C._dispatch_get_all_op_names():
            name = full_name.removeprefix("c10d::")
            if name != full_name:
                operator = getattr(torch.ops.c10d, name).default
                # A dispatch mode would put Python frames above the guard's kernel.
                _library.impl(name, torch.library.fallthrough_kernel, "Python")
                if operator._schema.returns and name != "recv_any_source_":
                    _library.impl(name, _kernel(name, operator), "CPU", with_keyset=True)
    patch.wrap(dist.Work, "wait", _wait)
    patch.wrap(distributed_c10d, "_new_process_group_helper", _new_group)
    patch.wrap(dist, "destroy_process_group", _destroy)
    patch.replace(dist.ProcessGroup, "_start_coalescing", _start_coalescing)
    patch.replace(dist.ProcessGroup, "_end_coalescing", _end_coalescing)
    patch.replace(dist.ProcessGroupGloo, "supports_coalescing", True)
