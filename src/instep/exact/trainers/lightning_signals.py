"""Holds the signals of a preemption until all ranks can handle them at the same place.

Lightning's handlers communicate, and Slurm's requeue saves a checkpoint. Inside a step, the one would be a collective
in a micro-batch, and the other could save half an update.
"""

import signal
from collections.abc import Callable
from importlib import import_module
from types import FrameType
from typing import Any

from instep.exact.trainers.job import Job
from instep.exact.trainers.patches import Patches, do_nothing
from instep.torch_compat.frameworks import lightning as internals


class HeldSignals:
    def __init__(self, trainer: Any, job: Job, package: str, patches: Patches) -> None:
        self._trainer, self._job = trainer, job
        self._stop = import_module(f"{package}.utilities.exceptions").SIGTERMException
        self._received: set[int] = set()
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        for number in signal.valid_signals():
            handler = signal.getsignal(number)
            if callable(handler) and type(handler).__module__.startswith(f"{package}."):
                self._handlers[int(number)] = handler
                patches.callback(signal.signal, number, signal.signal(number, self._hold))
        if hasattr(trainer.fit_loop.epoch_loop, internals.SHARE_SIGTERM):
            patches.wrap(trainer.fit_loop.epoch_loop, internals.SHARE_SIGTERM, do_nothing)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self._received.add(int(number))

    def handle(self, place: str, may_stop: bool = True) -> None:
        """All ranks call this together, and handle what any of them has received."""
        numbers = set().union(*self._job.gather(f"the signals at {place}", list(self._received)))
        for number in sorted(numbers if may_stop else numbers - {signal.SIGTERM}):
            self._handlers[number](number, None)
            self._received.discard(number)
        if may_stop and self._trainer.received_sigterm:
            raise self._stop
