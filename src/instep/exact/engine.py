"""The rule that one loop over shards is open at a time."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from instep.exact import environment
from instep.exact.errors import ExactError, SharedError, describe, some
from instep.exact.replica import FINISH_THE_LOOP, Replica
from instep.exact.shard_loop import ShardLoop
from instep.exact.step import Step
from instep.library import generators
from instep.torch_compat import training as internals

_STARTED_OVER = (
    "the script draws from its own generator {} between steps, and after the resume that has started over, so it "
    "repeats its first values. Save and load its state too, make it anew from the epoch or the step, or draw from "
    "torch's, numpy's or Python's global generator"
)
_TIMED_KERNELS = (
    "this version of torch.compile chooses GPU kernels by timing them in each process, so the results may differ by "
    "rank and by run: use a torch whose Inductor has a deterministic mode, or leave out torch.compile"
)


class Engine(Replica):
    latest: Step | None = None
    current: ShardLoop | None = None
    before_collective: Callable[[str], None] | None = None  # of the script's, outside shards

    @contextmanager
    def running(self, scripts: generators.Named) -> Iterator[None]:
        """Around a rank's own work on shards, which may draw from these generators of the script's."""
        self._lent = {**self._models, **scripts}
        self.statistics.begin(self.device)
        self.thread = threading.get_ident()
        if self.device.type == "cuda":
            torch.backends.cudnn.benchmark = False  # again, since scripts turn it on after building their model
            self.precisions = environment.precisions(self.device)
            environment.warn_of_changes(self.saved_precisions, self.precisions, stacklevel=1)
            self.saved_precisions = {}
            if self.monitor.compares_values and internals.inductor_times_kernels():
                warnings.warn(_TIMED_KERNELS, stacklevel=1)
        try:
            if torch.get_num_threads() != self.threads:
                raise ExactError(
                    f"torch now uses {torch.get_num_threads()} threads and the run began with {self.threads}, which "
                    "changes how sums round: pass the number as Exact(threads=...) instead"
                )
            with generators.borrowed(self._lent):
                yield
        finally:
            self.thread, self._lent = None, {}

    def shard_loop(self, step: Step) -> Iterator[Any]:
        self.require_idle("a loop over a step's shards was started")
        step._totals = step._failure = None
        shard_loop = self.current = ShardLoop(self, step)
        try:
            scripts = self.callers.used_at(sys._getframe())
            with self.running(scripts):
                if again := self.own_generators.at_step(scripts):
                    self.cursors.refuse(_STARTED_OVER.format(some([path.lstrip(".") for path in again])))
                yield from shard_loop.shards()
        except BaseException as error:
            if isinstance(error, GeneratorExit):
                # The loop's body raised or broke out. A generator is told neither which, nor what was raised.
                left = f"left step {self.step} early{_at(sys._getframe().f_back)}"
                failure = (
                    f"{left}: {shard_loop.error}"
                    if shard_loop.error
                    else f"{left}, by an exception (see its output) or a break"
                )
                step._failure = f"this rank {left}. {FINISH_THE_LOOP}"
            else:
                failure, step._failure = f"raised {describe(error)}", str(error)
            if not self.closed:
                shard_loop.undo()
                if not isinstance(error, SharedError):
                    self.channel.report_failure(failure)
            raise
        finally:
            self.current = None
        try:
            shard_loop.finish()
        except ExactError as error:
            step._failure = str(error)
            raise


def _at(frame: FrameType | None) -> str:
    return f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
