"""Streams, events and graph capture. Only communication and waits are queued: other operations run at once."""

import _thread
import contextlib
import os
import queue
import sys
import threading
import time

import torch

from instep.guard.in_rank import blocking
from instep.torch_compat import c10d

EVENT_DELAY = 0.01  # a device is always somewhat behind its host
_PLUMBING = ("/gpu_like/", "/fake_cuda/", "/patch.py", "/threading.py", "/torch/_ops.py", "/torch/_compile.py")
_PLUMBING += ("/torch/_dynamo/eval_frame.py", "/torch/overrides.py")


class State:
    capturing = False
    capture_error = None
    sync_is_error = False
    pending = {}  # noqa: RUF012  # by storage address, the events of the collectives that use it


def forbid_in_capture(what):
    if State.capturing:
        State.capture_error = RuntimeError(f"CUDA error: {what} is not permitted when stream is capturing")
        raise State.capture_error


def note_sync(what):
    forbid_in_capture(what)
    if State.sync_is_error:
        raise RuntimeError(f"called a synchronizing CUDA operation: {what}")


class Event:
    def __init__(self, *args, **kwargs):
        self.done, self._recorded = threading.Event(), 0.0
        self.done.set()

    def record(self, stream=None):
        self.done, self._recorded = threading.Event(), time.monotonic()
        (stream or current_stream()).put(self.done.set)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        forbid_in_capture("an event query")
        return self.done.is_set() and time.monotonic() - self._recorded > EVENT_DELAY

    def synchronize(self):
        if not self.query():
            note_sync("an event synchronization")
            self.done.wait()
            time.sleep(EVENT_DELAY)


class Stream:
    made = []  # noqa: RUF012

    def __init__(self, *args, **kwargs):
        self.cuda_stream = self.stream_id = len(self.made)
        self.made.append(self)
        self._process = None

    def __enter__(self):
        self._before, _current.stream = _current.stream, self

    def __exit__(self, *error):
        _current.stream = self._before

    def put(self, task):
        if self._process != os.getpid():
            self._process, self._tasks = os.getpid(), queue.SimpleQueue()
            _thread.start_new_thread(self._run, ())
        self._tasks.put(task)

    def _run(self):
        while True:
            self._tasks.get()()

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.put(event.done.wait)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        note_sync("a stream synchronization")
        self.record_event().done.wait()


class _Current(threading.local):
    stream = Stream()


_current = _Current()


def current_stream(device=None):
    return _current.stream


@contextlib.contextmanager
def on_stream(stream):
    before, _current.stream = _current.stream, stream
    try:
        yield
    finally:
        _current.stream = before


def synchronize(device=None):
    for stream in list(Stream.made):
        stream.synchronize()


def _address(tensor):
    with torch._C.DisableTorchFunction():
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
        return tensor.untyped_storage()._cdata if plain else None


def keep_busy(tensors, event):
    State.pending = {key: events for key, events in list(State.pending.items()) if not all(map(_is_done, events))}
    for tensor in tensors:
        State.pending.setdefault(_address(tensor), []).append(event)


def _is_done(event):
    return event.done.is_set()


def wait_for(*tensors):
    """Block the host until no queued collective uses these tensors."""
    for tensor in tensors if State.pending else ():
        _wait_for_storage(_address(tensor))


def _wait_for_storage(address):
    for event in State.pending.get(address, ()) if address else ():
        event.done.wait()


class Graph:
    """Captured work runs once, during the capture. A replay runs no Python, and here does nothing."""

    def capture_begin(self):
        State.capturing, State.capture_error = True, None

    def capture_end(self):
        State.capturing = False

    def replay(self):
        pass


@contextlib.contextmanager
def capture(graph, *args, **kwargs):
    synchronize()
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()
    if State.capture_error:
        raise RuntimeError("CUDA error: operation failed due to a previous error in capture") from State.capture_error


def _as_if_in_cpp(frame):
    """A thread that is blocked in this mode shows the frame that called into it."""
    top, inside = frame, False
    while frame.f_back and any(part in frame.f_code.co_filename for part in _PLUMBING):
        inside |= _PLUMBING[0] in frame.f_code.co_filename
        frame = frame.f_back
    return frame if inside else top


def install():
    for owner in torch.cuda, torch.accelerator:
        owner.current_stream, owner.synchronize = current_stream, synchronize
    torch.cuda.Stream, torch.cuda.Event, torch.cuda.stream = Stream, Event, on_stream
    torch.cuda.CUDAGraph = torch.cuda.graphs.CUDAGraph = Graph
    torch.cuda.graph = capture
    torch.cuda.is_current_stream_capturing = lambda: State.capturing
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(State, "sync_is_error", mode in ("error", 2))
    c10d._cuda_has_started = lambda: True
    blocking.STALL_SECONDS = 0.5
    c10d.current_stream = c10d.waiting_stream = lambda *device: current_stream().cuda_stream
    frames, resize = sys._current_frames, torch.UntypedStorage.resize_
    sys._current_frames = lambda: {thread: _as_if_in_cpp(frame) for thread, frame in frames().items()}
    torch.UntypedStorage.resize_ = lambda storage, size: _wait_for_storage(storage._cdata) or resize(storage, size)
