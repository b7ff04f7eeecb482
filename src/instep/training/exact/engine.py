"""What the parts of a run share, and the rule that one loop over shards is open at a time."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from types import FrameType
from typing import Any

import torch
from torch import nn

from instep.training import generators, seeds
from instep.training.exact import model as models
from instep.training.exact.cursors import Cursors
from instep.training.exact.errors import ExactError, SharedError, describe
from instep.training.exact.gradients import Gradients
from instep.training.exact.link import Link
from instep.training.exact.loader import Step
from instep.training.exact.statistics import Statistics
from instep.training.exact.sweep import LOSS_COLUMNS, WRITES_BYTES, Sweep

_STAY = (
    "Every shard counts towards the gradient, so let the loop over a step's shards run to its end: use `continue` to "
    "leave a shard out, and `break` in the loop over steps"
)


class Engine:
    def __init__(
        self, model: nn.Module, device: torch.device, link: Link, seed: int, shards: int, ignored: Iterable[str]
    ) -> None:
        self.device, self.link, self.seed, self.shards = device, link, seed, shards
        self.gradients = Gradients(model, device, link)
        self.statistics = Statistics(model)
        self.watch = models.Watch(model, self.statistics.known(), ignored)
        self.cursors = Cursors()
        self.callers = generators.Callers()
        self.table_shape = (-(-shards // link.size), LOSS_COLUMNS + self.statistics.width)
        double = any(parameter.dtype == torch.float64 for parameter in model.parameters())
        self.loss_dtype = torch.float64 if double else torch.float32
        self.threads = torch.get_num_threads()
        self.overlap = self.verify_next = self.closed = False
        self.owner: object = None
        self.step = 0
        self.maps = (0, 0)  # a step, and how many times `map` ran since
        self.latest: Step | None = None
        self.current: Sweep | None = None
        self.thread: int | None = None  # the one that is running shards
        self._owned = generators.held_by(*model.modules())
        named = generators.used_by(*dict.fromkeys(type(module) for module in model.modules()))
        self._models = {f"model{path}": each for path, each in named.items()}
        self._lent: generators.Named = {}  # the script's own, while shards run

    @property
    def payload(self) -> int:
        """The bytes that a sweep brings to its meeting."""
        rows, columns = self.table_shape
        return WRITES_BYTES + self.gradients.flag_count + (8 * rows * columns if self.device.type == "cpu" else 0)

    def require_equal(self, facts: list[str]) -> None:
        self.link.meet("the creation of an Exact")
        first = self.link.share(facts)
        own = next((pair for pair in zip_longest(first, facts, fillvalue="nothing") if pair[0] != pair[1]), None)
        for rank, pair in enumerate(self.link.collect(own)):
            if pair:
                raise SharedError(
                    f"rank 0 has {pair[0]} where rank {rank} has {pair[1]}. All ranks need the same arguments, model, "
                    "kind of device and version of torch"
                )

    def reseed(self, *key: int | str) -> None:
        seeds.reseed((self.seed, *key), {**self._lent, **self._owned}, self.device)

    def require_idle(self, event: str, also_closed: bool = False) -> None:
        if self.closed and not also_closed:
            raise ExactError(f"{event}, but the run is closed")
        if self.thread is not None:
            raise ExactError(f"{event} while a loop over shards was still open. {_STAY}")

    @contextmanager
    def running(self, scripts: generators.Named) -> Iterator[None]:
        """Around a rank's own work on shards, which may draw from these generators of the script's."""
        self._lent = {**self._models, **scripts}
        self.statistics.begin(self.device)
        self.thread = threading.get_ident()
        if self.device.type == "cuda":
            torch.backends.cudnn.benchmark = False  # again, since scripts turn it on after building their model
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

    def sweep(self, step: Step) -> Iterator[Any]:
        self.require_idle("a loop over a step's shards was started")
        step._totals = step._failure = None
        sweep = self.current = Sweep(self, step)
        try:
            with self.running(self.callers.used_at(sys._getframe())):
                yield from sweep.shards()
        except BaseException as error:
            if isinstance(error, GeneratorExit):
                # The loop's body raised or broke out. A generator is told neither which, nor what was raised.
                left = f"left step {self.step} early{_at(sys._getframe().f_back)}"
                failure = (
                    f"{left}: {sweep.error}" if sweep.error else f"{left}, by an exception (see its output) or a break"
                )
                step._failure = f"this rank {left}. {_STAY}"
            else:
                failure, step._failure = f"raised {describe(error)}", str(error)
            if not self.closed:
                sweep.undo()
                if not isinstance(error, SharedError):
                    self.link.abandon(failure)
            raise
        finally:
            self.current = None
        try:
            sweep.finish()
        except ExactError as error:
            step._failure = str(error)
            raise


def _at(frame: FrameType | None) -> str:
    return f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
