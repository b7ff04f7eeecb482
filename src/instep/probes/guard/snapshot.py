"""Tells the watcher where the rank is, from a side thread, while the main one may be blocked."""

import _thread
import inspect
import os
import re
import sys
import threading
import traceback
from contextlib import suppress
from types import FrameType

import msgspec
import torch

from instep.probes import usercode
from instep.probes.guard import journal, replicas, seams
from instep.records.ring import Files
from instep.records.trace import Raised, Snapshot
from instep.torch_internals import c10d

_DEVICE_SYNC = re.compile(r"(\.(item|cpu|tolist|synchronize)|_cuda_synchronize)\(\)$")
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
    seams.__file__,
)


def answer_bell(opened: journal.Journal) -> None:
    # A bare thread, which `threading.enumerate()` does not list and which nothing joins at exit.
    _thread.start_new_thread(_serve, (opened, os.open(opened.files.bell, os.O_RDWR)))


def _serve(opened: journal.Journal, bell: int) -> None:
    while os.read(bell, 256):
        with suppress(Exception):  # the watcher does without a snapshot
            write(opened)
            if opened.gate.closed:
                sys.stdout.flush()


def write(opened: journal.Journal, stack: bool = True) -> None:
    snapshot = _look(opened.thread) if stack else Snapshot()
    snapshot.samples = replicas.recent_samples()
    Files.replace(opened.files.snapshot, msgspec.msgpack.encode(snapshot))


def describe(error: BaseException) -> Raised:
    summary = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
    return Raised(summary[:300], usercode.raised_from(error), "".join(traceback.format_exception(error))[-20_000:])


def _look(main: int) -> Snapshot:
    threads = sys._current_frames()
    top = threads.pop(main)
    del threads[threading.get_ident()]
    place = usercode.place_of(top)
    handled = sys._current_exceptions().get(main)
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    return Snapshot(
        stack=usercode.user_stack(top),
        module=_module_name(top),
        in_collective=top.f_code.co_filename.endswith(_WAITING_FILES),
        in_device_sync=bool(place.columns and _DEVICE_SYNC.search(place.running)),
        other_threads=any(usercode.user_place(frame) for frame in threads.values()),
        handling=describe(error) if isinstance(error, Exception) else None,
    )


def _module_name(top: FrameType) -> str:
    """The innermost module that is running, by its name in the outermost."""
    calls = (frame for frame in usercode.frames(top) if frame.f_code is _MODULE_CALL)
    modules = [frame.f_locals["self"] for frame in calls]
    if not modules:
        return ""
    name = next((name for name, module in modules[-1].named_modules() if module is modules[0]), "")
    name = name.removeprefix("module").lstrip(".")
    return f"{name} ({type(modules[0]).__name__})" if name else ""
