"""`instep.Exact`."""

import atexit
import json
import operator
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, Self

import torch
from torch import Tensor

from instep.training.exact import environment, tripwires
from instep.training.exact import model as models
from instep.training.exact.engine import Engine
from instep.training.exact.errors import ExactError, SharedError, describe
from instep.training.exact.link import Link
from instep.training.exact.loader import Loader
from instep.training.exact.mapping import map_samples

FORMAT = 1
MOST_SHARDS = 1 << 16

_runs: "weakref.WeakSet[Exact]" = weakref.WeakSet()


def live() -> list["Exact"]:
    """The runs of this process that are not closed."""
    return list(_runs)


class Exact:
    """Takes DDP's place, and trains to the same bits on any number of ranks. Every rank must make the same calls.

    Args:
        model: Everything that learns: a module, or a list or dict of modules and parameters. Rank 0's values are
            copied to the others.
        seed: Decides the order of the data and every random draw from here on. Seed before building the model too.
        shards: How many pieces a global batch is cut into, and so the most ranks that have work. It is part of the
            experiment, like the batch size.
        device: Move the model there. Plain "cuda" means this rank's GPU.
        threads: torch's CPU threads on each rank. Their number changes how sums round.
        deterministic: Use torch's deterministic kernels. Without them the promise holds only if `verify` passes.
        ignore_buffers: Names or glob patterns of buffers that forward may change because they are mere caches.
        shared_memory: Use shared memory when all ranks are on one host. The bits are the same without.
        overlap: Exchange gradients during the last shard's backward. By default on GPUs only.
        timeout: How long to wait for other ranks. By default as long as torch does.
    """

    def __init__(
        self,
        model: models.Learners,
        *,
        seed: int = 0,
        shards: int = 8,
        device: torch.device | str | int | None = None,
        threads: int = 1,
        deterministic: bool = True,
        ignore_buffers: Iterable[str] = (),
        shared_memory: bool = True,
        overlap: bool | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        self.seed, self.shards = operator.index(seed), operator.index(shards)
        if not 1 <= self.shards <= MOST_SHARDS or threads < 1:
            raise ValueError(
                f"shards must be from 1 to {MOST_SHARDS} and threads at least 1, not {shards} and {threads}"
            )
        self.model = models.as_module(model)
        if device is not None:
            self.model.to(_own(torch.device(device)))
        self.device = models.device_of(self.model)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self._environment = environment.describe(self.device, threads, deterministic)
        with ExitStack() as undo:
            undo.enter_context(environment.pinned(threads, deterministic))
            link = Link(self.device, timeout)
            undo.callback(link.close)
            self.rank, self.world_size = link.rank, link.size
            ignored = [ignore_buffers] if isinstance(ignore_buffers, str) else ignore_buffers
            engine = self._engine = Engine(self.model, self.device, link, self.seed, self.shards, ignored)
            undo.callback(engine.gradients.close)
            engine.overlap = self.device.type == "cuda" if overlap is None else overlap
            arguments = {"seed": seed, "shards": shards, "overlap": engine.overlap, "shared_memory": shared_memory}
            facts = [f"{name}={value}" for name, value in arguments.items()]
            engine.require_equal(facts + environment.essential(self._environment) + models.layout(self.model))
            models.broadcast(self.model, self.device, link)
            link.widen(engine.payload, shared_memory, self.device.type == "cpu" and not engine.overlap)
            self._undo = undo.pop_all()
        engine.owner = self  # loaders keep the run alive
        engine.reseed("start")
        tripwires.arm(engine)
        _runs.add(self)
        atexit.register(_linger_at_exit, weakref.ref(link), os.getpid())

    @property
    def step(self) -> int:
        """How many steps have finished, counting those before a resume."""
        return self._engine.step

    def loader(self, dataset: Any, batch_size: int | None = None, *, name: str | None = None, **options: Any) -> Loader:
        """Steps over global batches of the whole dataset. Takes DataLoader's options, with samplers that ignore ranks.

        Loaders of one `name` count their epochs together, and share a place in a saved state. Without one, those do
        that have the same dataset and batch size.
        """
        return Loader(self._engine, dataset, batch_size, name, **options)

    def backward(
        self, loss: Tensor, weight: float | Tensor | None = None, *, scaler: torch.amp.GradScaler | None = None
    ) -> None:
        """Backpropagate a shard's mean loss. `weight` is how many things it is the mean of: by default, its samples.

        The step's gradient is that of the weighted mean over all calls in all shards. With `scaler`, the gradient is
        scaled and `step.loss` is not.
        """
        if self._engine.current is None:
            raise ExactError("run.backward belongs inside the loop over a step's shards: `for batch in step:`")
        self._engine.current.backward(loss, weight, scaler)

    def map(self, function: Callable[[Any], Any], dataset: Any, batch_size: int, **options: Any) -> Any:
        """`function`'s outputs for every sample, in order, on the CPU of every rank.

        It gets one collated shard at a time, without gradients, and returns a tensor, array or list with an entry for
        each sample, or a tuple or dict of those. The model's buffers and the training's randomness stay as they are.
        """
        return map_samples(self._engine, function, dataset, batch_size, options)

    def verify(self) -> None:
        """Have each rank repeat another's shard in the next loop over shards, which raises unless the bits agree.

        That loop gets one more turn, with `step.verifying` set. The training's result does not change.
        """
        self._engine.require_idle("run.verify was called")
        self._engine.verify_next = True

    def state_dict(self) -> dict[str, int | str]:
        """Where the run stands, in plain values that are equal on all ranks. The model and optimizer are not in it."""
        self._engine.require_idle("run.state_dict was called", also_closed=True)
        return {
            "format": FORMAT,
            "seed": self.seed,
            "shards": self.shards,
            "step": self.step,
            "loaders": self._engine.cursors.dumps(),
            "environment": json.dumps(self._environment),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state that was saved on any number of ranks. Loaders may be made before or after."""
        engine = self._engine
        engine.require_idle("run.load_state_dict was called")
        if state.get("format") != FORMAT:
            raise ExactError(f"this instep reads states of format {FORMAT}, and this one's is {state.get('format')!r}")
        for name, own in {"shards": self.shards, "seed": self.seed}.items():
            if state[name] != own:
                raise ExactError(
                    f"the state was saved with {name}={state[name]}, and this run has {name}={own}, which is another "
                    f"experiment. Pass {name}={state[name]}, which works on any number of ranks, or load no state"
                )
        if changes := environment.changes(json.loads(state["environment"]), self._environment):
            warnings.warn(
                f"the bits may differ from those of a run that never stopped: {'; '.join(changes)}", stacklevel=2
            )
        step = int(state["step"])
        engine.cursors.loads(state["loaders"])
        engine.step, engine.maps = step, (step, 0)
        engine.watch.restart()
        engine.reseed("after", step - 1, 0)

    def close(self) -> None:
        """Release the run's groups and hooks, and unpin torch's settings. Not needed at the end of a script."""
        self._engine.closed = True
        tripwires.disarm(self._engine)
        _runs.discard(self)
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, SharedError) and not self._engine.link.told:
            self._engine.link.abandon(f"raised {describe(error)}")
        self.close()


def _own(device: torch.device) -> torch.device:
    if device.type == "cuda" and device.index is None:
        # A launcher may show each rank only its own GPU.
        local = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        return torch.device("cuda", local if torch.cuda.device_count() > 1 else 0)
    return device


def _linger_at_exit(reference: "weakref.ref[Link]", process: int) -> None:
    if (link := reference()) and os.getpid() == process:
        link.linger()
