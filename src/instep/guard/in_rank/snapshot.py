"""Tells the watcher where the rank is, from a side thread, while the main one may be blocked."""

import _thread
import inspect
import os
import sys
import threading
import traceback
from contextlib import suppress
from types import FrameType

import msgspec
import torch

from instep.guard.events import Raised, Snapshot
from instep.guard.in_rank import blocking, collectives, hooks, journal, replicas, sampling
from instep.guard.ring import RankFiles
from instep.instrument import user_code
from instep.torch_compat import c10d, patch

_MODULE_CALL = inspect.unwrap(torch.nn.Module.__call__).__code__  # `check` has wrapped it
_WAITING_FILES = (
    "/torch/distributed/distributed_c10d.py",
    "/torch/distributed/_functional_collectives.py",
    "/torch/distributed/utils.py",
    "/torch/nn/parallel/distributed.py",
    "/torch/autograd/graph.py",
    "/torch/_ops.py",
    c10d.__file__,
    journal.__file__,
    hooks.__file__,
    collectives.__file__,
)

_stalls = blocking.StallDetector()


def serve_snapshots(opened: journal.Journal) -> None:
    # A bare thread, which `threading.enumerate()` does not list and which nothing joins at exit.
    _thread.start_new_thread(_serve, (opened, os.open(opened.files.snapshot_requests, os.O_RDWR)))


def _serve(opened: journal.Journal, snapshot_requests: int) -> None:
    while os.read(snapshot_requests, 256):
        with suppress(Exception):  # the watcher does without a snapshot
            write(opened)
            if opened.gate.closed:
                sys.stdout.flush()


def write(opened: journal.Journal, stack: bool = True) -> None:
    snapshot = _look(opened.thread) if stack else Snapshot()
    snapshot.samples = list(replicas.current.samples.recent) if replicas.current else []
    RankFiles.replace(opened.files.snapshot, msgspec.msgpack.encode(snapshot))


def describe(error: BaseException) -> Raised:
    summary = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
    return Raised(summary[:300], user_code.raised_from(error), "".join(traceback.format_exception(error))[-20_000:])


def _look(main: int) -> Snapshot:
    threads = sys._current_frames()
    top = threads.pop(main)
    del threads[threading.get_ident()]
    file = top.f_code.co_filename.removesuffix(patch.SKIPPED)
    job = collectives.current
    stalled = main == threading.main_thread().ident and _stalls.is_stalled()
    handled = sys._current_exceptions().get(main)
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    return Snapshot(
        stack=user_code.user_stack(top),
        module=_module_name(top),
        in_collective=file.endswith(_WAITING_FILES),
        stalled=stalled,
        issuing=stalled and file == c10d.__file__,
        # Which stream the host waits for cannot be seen. It is the default one unless the script switches streams.
        in_device_sync=stalled
        and blocking.can_wait_for_device(top)
        and not (job and job.calls.script_switches_streams),
        unfinished_sends=job.waits.unfinished_sends()
        if job and stalled and not sampling.captures.begun_through_torch
        else [],
        other_threads=any(user_code.user_place(frame) for frame in threads.values()),
        handling=describe(error) if isinstance(error, Exception) else None,
    )


def _module_name(top: FrameType) -> str:
    """The innermost module that is running, by its name in the outermost."""
    calls = (frame for frame in user_code.frames(top) if frame.f_code is _MODULE_CALL)
    modules = [frame.f_locals["self"] for frame in calls]
    if not modules:
        return ""
    name = next((name for name, module in modules[-1].named_modules() if module is modules[0]), "")
    name = name.removeprefix("module").lstrip(".")
    return f"{name} ({type(modules[0]).__name__})" if name else ""
