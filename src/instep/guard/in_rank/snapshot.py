"""Tells the watcher where the rank is, from a side thread, while the main one may be blocked."""

import _thread
import os
import sys
import threading
import traceback
from contextlib import suppress
from types import FrameType

import msgspec

from instep.guard.events import Raised, Snapshot
from instep.guard.in_rank import blocking, journal
from instep.guard.in_rank.probe import JobState
from instep.guard.ring import RankFiles
from instep.instrument import hooks, user_code
from instep.torch_compat import c10d, patch
from instep.torch_compat.modules import MODULE_CALL

_WAITING_FILES = (
    "/torch/distributed/distributed_c10d.py",
    "/torch/distributed/_functional_collectives.py",
    "/torch/distributed/utils.py",
    "/torch/nn/parallel/distributed.py",
    "/torch/autograd/graph.py",
    "/torch/_ops.py",
    c10d.__file__,
    journal.__file__,
)

_stalls = blocking.StallDetector()


def serve(job: JobState) -> None:
    # A bare thread, which `threading.enumerate()` does not list and which nothing joins at exit.
    _thread.start_new_thread(_answer, (job, os.open(job.journal.files.snapshot_requests, os.O_RDWR)))


def _answer(job: JobState, requests: int) -> None:
    while os.read(requests, 256):
        with suppress(Exception):  # the watcher does without a snapshot
            write(job)
            if job.journal.gate.closed:
                sys.stdout.flush()


def write(job: JobState, stack: bool = True) -> None:
    snapshot = _look(job) if stack else Snapshot()
    snapshot.samples = list(job.replicas.samples.recent)
    RankFiles.replace(job.journal.files.snapshot, msgspec.msgpack.encode(snapshot))


def describe(error: BaseException) -> Raised:
    summary = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
    return Raised(summary[:300], user_code.raised_from(error), "".join(traceback.format_exception(error))[-20_000:])


def _look(job: JobState) -> Snapshot:
    main, threads = job.journal.thread, sys._current_frames()
    top = threads.pop(main)
    del threads[threading.get_ident()]
    file = top.f_code.co_filename.removesuffix(patch.SKIPPED)
    stalled = main == threading.main_thread().ident and _stalls.is_stalled()
    # Which stream the host waits for cannot be seen. It is the default one unless the script switches streams.
    on_default_stream = not job.collectives.calls.script_switches_streams
    may_query_events = stalled and not job.captures.begun_through_torch
    handled = sys._current_exceptions().get(main)
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    return Snapshot(
        stack=user_code.user_stack(top),
        module=_module_name(top),
        in_collective=file.endswith(_WAITING_FILES) or (file == hooks.__file__ and _is_in_wait(top)),
        stalled=stalled,
        issuing=stalled and file == c10d.__file__,
        in_device_sync=stalled and on_default_stream and blocking.can_wait_for_device(top),
        unfinished_sends=job.collectives.waits.unfinished_sends() if may_query_events else [],
        other_threads=any(user_code.user_place(frame) for frame in threads.values()),
        handling=describe(error) if isinstance(error, Exception) else None,
    )


def _is_in_wait(hook: FrameType) -> bool:
    """The frame of a hook is on top while the native function that it has called runs."""
    return getattr(hook.f_locals.get("original"), "__name__", "") == "wait"


def _module_name(top: FrameType) -> str:
    """The innermost module that is running, by its name in the outermost."""
    calls = (frame for frame in user_code.frames(top) if frame.f_code is MODULE_CALL)
    modules = [frame.f_locals["self"] for frame in calls]
    if not modules:
        return ""
    name = next((name for name, module in modules[-1].named_modules() if module is modules[0]), "")
    name = name.removeprefix("module").lstrip(".")
    return f"{name} ({type(modules[0]).__name__})" if name else ""
