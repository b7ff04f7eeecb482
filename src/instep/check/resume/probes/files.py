"""Notes where a script saves, which files it opens to do so, and which it reads before it trains."""

import os
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from types import ModuleType
from typing import Any

import numpy as np
import torch
import wrapt

from instep.check.probes import journal as check_journal
from instep.check.probes import position
from instep.check.resume import events
from instep.check.resume.probes.driver_line import DriverLine
from instep.check.resume.probes.steps import TrainingStepProbe
from instep.check.sandbox import plan as plans
from instep.instrument import hooks, user_code
from instep.instrument.journal import Journal, shielded
from instep.instrument.probe import Probe

_TRAINERS = ("transformers.trainer", "lightning.pytorch.", "pytorch_lightning.", "deepspeed.")
_PICKLES_TENSORS = "torch.storage"  # through `torch.save` and `torch.load`, as when a collective sends an object
_STACK_DEPTH = 8  # of a save: enough to reach the training loop


def _argument(place: int, *names: str) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    return lambda args, kwargs: args[place] if len(args) > place else next(filter(None, map(kwargs.get, names)), None)


def _path_of(file: Any) -> str:
    """Of a name or an open file; empty for a buffer."""
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "path", None) or getattr(file, "name", None)
    return os.path.abspath(os.fsdecode(name)) if isinstance(name, str | os.PathLike) else ""


def _is_for_a_file() -> bool:
    module = user_code.calling_frame().f_globals.get("__name__") or ""
    return module != _PICKLES_TENSORS and not position.is_loading()


class _SerializerProbe(Probe):
    def __init__(self, journal: Journal) -> None:
        super().__init__(check_journal.fail)
        self._journal = journal

    def _listen(self, owner: Any, name: str, file: Callable[..., Any], listener: Callable[[Any], Any]) -> None:
        if hasattr(owner, name):
            self.keep(hooks.on_call(owner, name, lambda *args, **kwargs: listener(file(args, kwargs))))

    def _listen_to_native_writers(self, listener: Callable[[Any], Any]) -> None:
        self._listen(torch, "save", _argument(1, "f"), listener)
        self._listen_to_safetensors("serialize_file", _argument(1, "filename"), listener)

    def _listen_to_safetensors(self, name: str, file: Callable[..., Any], listener: Callable[[Any], Any]) -> None:
        def imported(module: ModuleType) -> None:
            self._listen(module, name, file, listener)

        wrapt.register_post_import_hook(imported, "safetensors.torch")


class CheckpointSaveProbe(_SerializerProbe):
    """Hears of each serializer that is called once training has begun."""

    def __init__(self, journal: Journal, on_save: Callable[[], None] = lambda: None) -> None:
        super().__init__(journal)
        self._on_save = on_save

    def install(self) -> None:
        self._listen_to_native_writers(self._serializing)
        self._listen(pickle, "dump", _argument(1, "file"), self._serializing)
        for name in ("savez", "savez_compressed"):
            self._listen(np, name, _argument(0, "file"), self._serializing)

    @shielded
    def _serializing(self, file: Any) -> None:
        is_helper = threading.current_thread() is not threading.main_thread() or "/" in check_journal.lineage.name
        if (position.process.backwards or is_helper) and _is_for_a_file():
            by_trainer = any(
                (each.f_globals.get("__name__") or "").startswith(_TRAINERS)
                for each in user_code.library_frames(sys._getframe())
            )
            self._journal.write(
                events.Serialized(_path_of(file), position.stack(_STACK_DEPTH), by_trainer, position.process.backwards)
            )
            self._on_save()


class FileProbe(_SerializerProbe):
    def __init__(self, journal: Journal, config: events.Config, line: DriverLine, steps: TrainingStepProbe) -> None:
        super().__init__(journal)
        self._config, self._line, self._steps = config, line, steps
        self._names = {os.path.basename(path) for path in config.watched}
        self._plan = plans.decode(os.environ[plans.VARIABLE])
        self._numbers = count()

    def install(self) -> None:
        self._listen(torch, "load", _argument(0, "f"), self._deserializing)
        self._listen(pickle, "load", _argument(0, "file"), self._deserializing)
        self._listen_to_safetensors("safe_open", _argument(0, "filename"), self._deserializing)
        for owner, name in (torch, "set_rng_state"), (torch.cuda, "set_rng_state"), (np.random, "set_state"):
            self.keep(hooks.on_call(owner, name, self._setting_generator))
        if self._config.reports_writes:
            self._listen_to_native_writers(self._writing_natively)
        if self._config.reports_writes or self._config.watched:
            sys.addaudithook(partial(_on_open, self._opening))

    @shielded
    def _deserializing(self, file: Any) -> None:
        if not self._steps.finished and _is_for_a_file():
            self._reading(path := _path_of(file))
            self._journal.write(events.Deserialized(path, position.place()))
            self._steps.forget_state()

    @shielded
    def _setting_generator(self, *args: Any, **kwargs: Any) -> None:
        if not self._steps.finished:
            self._journal.once(events.GeneratorSet(position.place()))

    @shielded
    def _opening(self, path: str, flags: int) -> None:
        if not self.is_installed:
            return
        if not flags & (os.O_WRONLY | os.O_RDWR):
            if not self._steps.finished and os.path.basename(path) in self._names:
                self._reading(path)
        elif flags & (os.O_TRUNC | os.O_EXCL) and self._config.reports_writes and not _is_the_sandboxs():
            self._writing(path)

    def _reading(self, path: str) -> None:
        for each in {self._shown(path), self._shown(os.path.realpath(path))} & self._config.watched:
            self._journal.once(events.Read(each, position.place()))

    @shielded
    def _writing_natively(self, file: Any) -> hooks.After | None:
        if not isinstance(file, str | os.PathLike) or (number := self._writing(path := _path_of(file))) is None:
            return None
        before = _inode(path)
        return lambda result: None if before in (None, _inode(path)) else self._journal.write(events.Replaced(number))

    def _writing(self, path: str) -> int | None:
        path = self._shown(path)
        is_own = any(plans.is_within(path, each) for each in (*self._plan.shared, self._plan.scratch, "/dev"))
        if is_own or not self._steps.finished or position.rank() or position.is_loading():
            return None
        self._journal.write(events.Opened(number := next(self._numbers), path, position.place()))
        self._line.wait_before_writing(number)
        return number

    def _shown(self, path: str) -> str:
        """As the sandbox lists it: with no link among its folders, and without the place of the layer."""
        folder, name = os.path.split(os.path.abspath(path).removeprefix(self._plan.upper))
        return os.path.join(os.path.realpath(folder), name)


def _on_open(listener: Callable[[str, int], object], event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and not isinstance(args[0], int):
        listener(os.fsdecode(args[0]), args[2])


def _is_the_sandboxs() -> bool:
    """It copies a file where an overlay cannot rename it."""
    modules = (frame.f_globals.get("__name__") for frame in user_code.frames())
    return any(each in ("instep.check.sandbox.inside", "instep.check.sandbox.layer") for each in modules)


def _inode(path: str) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_ino
    return None
