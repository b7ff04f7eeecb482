"""In each Python process of the command: it runs as it is, until it shows that it may be a training job."""

import functools
import gc
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import wrapt

from instep.check.command import launchers, programs, requests
from instep.check.command.requests import STEP, Launcher, Program, Reason
from instep.check.launch import torch_first
from instep.check.sandbox import inside
from instep.instrument import user_code
from instep.torch_compat import patch

FOLDER = "INSTEP_COMMAND"  # of the requests

_END = signal.SIGRTMAX - 1  # from a child to its step; no scheduler uses it
_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000  # by default, collecting is a quarter of the time that a launcher takes
_attached = False


def attach(folder: str = "") -> None:
    global _attached
    if _attached:
        return
    _attached = True
    path = Path(folder or os.environ[FOLDER])
    settings = requests.read_settings(path)
    os.environ.update(settings.sandbox)
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    inside.attach()
    StepWatcher(path, settings.devices).install()


def _launcher_above() -> Launcher | None:
    """One that started this process and knows nothing of Python, such as `srun`."""
    text = os.environ.get(programs.LAUNCHER)
    return Launcher(*json.loads(text)) if text else None


def _this_step(began: int) -> Program:
    first, *arguments = sys.argv or [""]
    program = sys.orig_argv[-len(sys.argv)].removeprefix("-m") if first == "-m" else first
    return Program(
        began=began,
        program="" if first in ("-c", "-") else program,
        module=first == "-m",
        arguments=tuple(arguments),
        environment=dict(os.environ),
        folder=os.getcwd(),
        launcher=_launcher_above(),
    )


class StepWatcher:
    def __init__(self, folder: Path, devices: int) -> None:
        self._folder, self._devices = folder, devices
        self._asked: set[Reason] = set()
        self._lock = threading.RLock()
        began, owner = map(int, os.environ.get(STEP, "0 -1").split())
        is_spawned = owner > 0 and sys.argv[:1] == ["-c"] and "multiprocessing" in " ".join(sys.orig_argv)
        self._step = _this_step(began if is_spawned or not owner else time.time_ns())
        self._owner = owner if is_spawned else os.getpid()

    def install(self) -> None:
        os.environ[STEP] = f"{self._step.began} {self._owner}"
        self.ask("started")
        signal.signal(_END, lambda *_: self._end())
        launchers.install(self._folder, self._step, self._may_train)
        torch_first.after_importing_torch(self._watch_torch)
        wrapt.register_post_import_hook(self._watch_transformers, "transformers.modeling_utils")

    def ask(self, reason: Reason) -> None:
        """Returns only if the step is to go on."""
        with self._lock:
            if reason not in self._asked and not requests.ask(self._folder, reason, self._step):
                self._end()
            self._asked.add(reason)

    def _may_train(self, *args: Any, **kwargs: Any) -> None:
        self.ask("may train")

    def _watch_torch(self, torch: ModuleType) -> None:
        from instep.check import fake_cuda
        from instep.instrument import hooks

        def substituted(key: str, text: str) -> None:
            if key == "spawn":
                self._may_train()

        def backward(call: hooks.BackwardCall) -> None:
            self._may_train()
            self.ask("trains")

        fake_cuda.install(fake_cuda.DeviceSettings(self._devices, "cpu"), substituted)
        torch.nn.modules.module.register_module_parameter_registration_hook(self._may_train)
        for owner in torch.distributed, torch.distributed.distributed_c10d, torch.distributed.device_mesh:
            hooks.on_call(owner, "init_process_group", self._may_train)
        hooks.on_optimizer_made(self._may_train)
        hooks.on_backward(backward)
        patch.wrap(sys, "excepthook", self._crashed)

    def _watch_transformers(self, module: ModuleType) -> None:
        """It would fetch the weights before it makes a parameter."""
        load = module.PreTrainedModel.from_pretrained.__func__

        @functools.wraps(load)
        def from_pretrained(*args: Any, **kwargs: Any) -> Any:
            self._may_train()
            return load(*args, **kwargs)

        patch.replace(module.PreTrainedModel, "from_pretrained", classmethod(from_pretrained))

    def _crashed(self, show: Callable[..., None], kind: type, error: BaseException, entry: Any) -> None:
        """A script that expects a launcher's variables fails here, and may well train on the check's ranks."""
        show(kind, error, entry)
        if any(user_code.is_user_file(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(entry)):
            self.ask("crashed")

    def _end(self) -> NoReturn:
        import psutil

        from instep.guard.launcher import processes

        if os.getpid() != self._owner:
            os.kill(self._owner, _END)
            while True:
                time.sleep(60)
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            processes.kill(psutil.Process().children(recursive=True))
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(0)
