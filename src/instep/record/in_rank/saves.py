"""Records what leaves the job: an average of the weights, or a running statistic, may show nowhere else.

Functions that write files are given the tensors by name. Any other way out leads through numpy, lists or pickle.
"""

import _pickle
import functools
import math
import os
import pickle
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch
import wrapt
from xxhash import xxh3_64_intdigest

from instep.instrument import hooks, user_code
from instep.instrument.user_code import user_frame
from instep.record import events
from instep.record.in_rank import named_values, reading
from instep.record.in_rank.event_queue import Parts
from instep.record.in_rank.incidental import IncidentalNumbers
from instep.record.in_rank.reading import Reading
from instep.record.in_rank.recorder import Recorder, RecordProbe, observer
from instep.torch_compat import observing

# By the module that has it: a function, and the position and keyword of what it saves and of its file.
_Argument = tuple[int, str]
_WRITERS: dict[str, list[tuple[str, _Argument, _Argument]]] = {
    "torch": [("save", (0, "obj"), (1, "f"))],
    "torch.jit": [(f"RecursiveScriptModule.{name}", (0, "self"), (1, "f")) for name in ("save", "save_to_buffer")],
    "torch.export": [("save", (0, "ep"), (1, "f"))],
    "torch.onnx": [("export", (0, "model"), (2, "f"))],
    "torch.distributed.checkpoint": [
        (name, (0, "state_dict"), (1, "checkpoint_id")) for name in ("save", "async_save")
    ],
    "safetensors.torch": [(name, (0, "tensors"), (1, "filename")) for name in ("save", "save_file")],
    "safetensors.numpy": [(name, (0, "tensor_dict"), (1, "filename")) for name in ("save", "save_file")],
    "pickle": [("dump", (0, "obj"), (1, "file"))],
    "numpy": [("save", (1, "arr"), (0, "file")), ("savetxt", (1, "X"), (0, "fname"))],
}
_CONVERSIONS = {"numpy": "numpy", "__array__": "numpy", "tolist": "tolist", "__reduce_ex__": "pickle"}
_GENERATOR_STATES = {("uint8", torch.get_rng_state().numel()), ("uint8", 16), ("uint32", 624)}  # CPU, CUDA, numpy
_TORCH = os.path.dirname(torch.__file__) + os.sep
_MOST_NAMES = 1 << 14  # keys may be the ids of samples
_MOST_NUMBERS = 1 << 10  # of Python's in one file, which may be a log or a data set
_MOST_FROM_THREADS = 1 << 16  # the last tensors, which is several checkpoints
_FEW_PER_RANK = 16  # that many converted numbers are taken for a log, such as each rank's loss and timings
_FILE_BITS = 16  # tell one step's files apart, and are too few to recover a name from


class _Writing(threading.local):
    storages: set[int] | None = None  # those recorded for the file that this thread is writing
    file = 0


class SaveProbe(RecordProbe):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._names: set[str] = set()
        self._writing = _Writing()
        self._incidental = IncidentalNumbers()
        self._from_threads: deque[tuple[int, int, Parts, Parts, Parts, Parts]] = deque(maxlen=_MOST_FROM_THREADS)
        self._step, self._counts = 0, Counter[int]()  # how many tensors each site has converted in that step
        self._converted: dict[int, tuple[object, ...]] = {}  # the tensor that each site converted last

    def install(self) -> None:
        for name in ("savez", "savez_compressed"):
            self._watch(np, name, self._archive_begins)
        for method, name in _CONVERSIONS.items():
            self._watch(torch.Tensor, method, functools.partial(self._conversion_begins, name))
        for module in _WRITERS:
            wrapt.register_post_import_hook(self._watch_writers, module)
        self.replace(torch.serialization, "save", torch.save)  # these two are pickled by their other names
        self.replace(_pickle, "dump", pickle.dump)

    def at_exit(self) -> None:
        """What another thread saves belongs to no step in particular."""
        self.recorder.queue.rows += self._from_threads

    def _watch_writers(self, module: Any) -> None:
        for path, content, file in _WRITERS[module.__name__] if self.is_installed else ():
            *owners, name = path.split(".")
            owner = functools.reduce(lambda found, part: getattr(found, part, None), owners, module)
            if hasattr(owner, name):  # not every version has each
                self._watch(owner, name, functools.partial(self._file_begins, content, file))

    def _watch(self, owner: Any, name: str, begins: Callable[..., bool | None]) -> None:
        """`begins` returns True if the call writes a file."""

        def before(*args: Any, **kwargs: Any) -> hooks.After | None:
            return self._file_ends if self.recorder.on and begins(hooks.caller(), args, kwargs) else None

        self.keep(hooks.on_call(owner, name, before))

    def _file_ends(self, result: object) -> None:
        self._writing.storages = None

    @observer
    def _file_begins(
        self, content: _Argument, file: _Argument, caller: FrameType | None, args: Any, kwargs: dict[str, Any]
    ) -> bool:
        found = [args[position] if position < len(args) else kwargs.get(key) for position, key in (content, file)]
        return self._record_file(found[0], found[1], caller)

    @observer
    def _archive_begins(self, caller: FrameType | None, args: Any, kwargs: dict[str, Any]) -> bool:
        arrays = {f"arr_{index}": each for index, each in enumerate(args[1:])} | kwargs
        return self._record_file(arrays, args[0] if args else kwargs.get("file"), caller)

    def _record_file(self, content: Any, file: Any, caller: FrameType | None) -> bool:
        writing = self._writing
        if writing.storages is not None or not self.recorder.may_read() or self.recorder.phase == "data":
            return False
        writing.storages, writing.file = set(), _file_number(file)
        frame, numbers = user_frame(caller), 0
        for name, value in named_values.named(content):
            numbers += (is_number := isinstance(value, int | float))
            if not is_number or numbers <= _MOST_NUMBERS:
                self._record_saved(name or "tensor", value, frame)
        return True

    def _record_saved(self, name: str, value: Any, frame: FrameType | None) -> None:
        recorder, writing = self.recorder, self._writing
        in_step = recorder.watching()
        found = Reading(value)
        assert writing.storages is not None
        writing.storages.update(found.storages)
        decisive, caveat = self._weigh(value, saved_by_torch=torch.is_tensor(value))
        if not (decisive or caveat or _is_generator_state(value) or self._incidental.include(value)):
            caveat = "undecided"  # it may be a duration, or the best loss so far
        if decisive and not in_step:  # it may have been saved at another moment
            decisive, caveat = False, "undecided"
        if len(self._names) < _MOST_NAMES:
            self._names.add(name)
        name = name if name in self._names else "..."
        site = recorder.site("saved", name, frame, "other", decisive, caveat="unreadable" if found.unread else caveat)
        values = found.parts or found.constants
        if in_step:
            recorder.add(site, values, found.first, constants=writing.file, read=found)
        else:
            self._from_threads.append((site, recorder.queue.layout(found.first), 0, writing.file, 0, values))

    @observer
    def _conversion_begins(self, name: str, caller: FrameType | None, args: Any, kwargs: Any) -> None:
        recorder, tensor, storages = self.recorder, args[0], self._writing.storages
        if storages is not None:
            # Pickle finds the tensors in objects of any class.
            if name == "pickle" and (storage := reading.storage_of(tensor)) and storage not in storages:
                self._record_saved("a tensor within an object", tensor, user_frame(caller))
            return
        # Within a loader or a model, the batch or the output shows the result.
        if recorder.phase != "other" or not recorder.queue.trains or not caller:
            return
        file = caller.f_code.co_filename
        if file.startswith(_TORCH) or user_code.is_own_file(file) or not recorder.watching():
            return
        decisive, caveat = self._weigh(tensor, saved_by_torch=False)
        site = recorder.site("converted", name, user_frame(caller), "other", decisive, caveat=caveat)
        if caveat and self._is_repeated(site, tensor):
            return
        if self._step != recorder.queue.step:
            self._step, self._counts = recorder.queue.step, Counter()
        self._counts[site] += decisive  # weights have no name here, so their order stands for it
        found = Reading(tensor)
        recorder.add(site, found.parts, found.first, constants=self._counts[site], read=found)

    def _is_repeated(self, site: int, tensor: torch.Tensor) -> bool:
        """A whole data set may be converted at each step, to take a batch from it."""
        if not reading.storage_of(tensor) or tensor.is_inference():
            return False
        now = weakref.ref(tensor.untyped_storage()), tensor.data_ptr(), tensor.shape, observing.version_of(tensor)
        before, self._converted[site] = self._converted.get(site), now
        return before == now

    def _weigh(self, value: Any, saved_by_torch: bool) -> tuple[bool, events.Caveat]:
        """Whether a difference in it shows that the runs diverge; if not, whether it forbids calling them equal."""
        shape, parameters = named_values.shape_of(value), self.recorder.parameters
        if shape is None:
            return False, ""
        parameters.unread.discard(shape)
        size = math.prod(shape)
        if _is_generator_state(value):
            return False, ""
        if saved_by_torch:  # a single number may be a duration
            return size != 1 or not value.is_floating_point() or parameters.match(shape), ""
        if parameters.match_surely(shape):
            return True, ""
        return False, "undecided" if size > _FEW_PER_RANK * self.recorder.queue.world else ""


def _is_generator_state(value: Any) -> bool:
    """One that is never used is seeded anew in each run."""
    shape = named_values.shape_of(value)
    return shape is not None and (str(value.dtype).removeprefix("torch."), *shape) in _GENERATOR_STATES


def _file_number(file: Any) -> int:
    """Of the last part of its path, since the folders before that differ from run to run."""
    path = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    if not isinstance(path, str | os.PathLike):
        return 0
    return xxh3_64_intdigest(os.path.basename(os.fsencode(path))) % (1 << _FILE_BITS)
