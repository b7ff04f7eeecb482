"""`instep.Exact`."""

import atexit
import json
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, Self

import torch
from torch import Tensor

from instep.exact import environment, misuse
from instep.exact import model as models
from instep.exact.control_channel import ControlChannel
from instep.exact.engine import Engine
from instep.exact.errors import ExactError, SharedError, describe
from instep.exact.loader import Loader
from instep.exact.mapping import map_samples
from instep.exact.script import draws
from instep.library import control_flow, early_settings, generators

FORMAT = 2  # with the keys of format 1, which torch.distributed.checkpoint needs in order to load that
MOST_SHARDS = 1 << 16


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
        ignore_buffers: Names or glob patterns of buffers and attributes that shards may change, such as caches.
        compare_data: Compare what the datasets hold and some samples, and refuse data that differs by rank or resume.
        shared_memory: Use shared memory when all ranks are on one host. The bits are the same without.
        overlap: Exchange gradients during the last shard's backward. By default on GPUs only.
        timeout: How long to wait for other ranks. By default as long as torch does.
    """

    def __init__(
        self,
        model: models.Trainable,
        *,
        seed: int = 0,
        shards: int = 8,
        device: torch.device | str | int | None = None,
        threads: int = 1,
        deterministic: bool = True,
        ignore_buffers: Iterable[str] = (),
        compare_data: bool = True,
        shared_memory: bool = True,
        overlap: bool | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        self.seed, self.shards = operator.index(seed), operator.index(shards)
        if not 1 <= self.shards <= MOST_SHARDS or threads < 1:
            raise ValueError(
                f"shards must be from 1 to {MOST_SHARDS} and threads at least 1, not {shards} and {threads}"
            )
        generators.adopt(control_flow.frames()[-1])
        early_settings.settle()
        self.model = models.as_module(model)
        if device is not None:
            self.model.to(_own(torch.device(device)))
        self.device = models.device_of(self.model)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self._environment = environment.describe(self.device, threads, deterministic)
        with ExitStack() as undo:
            undo.enter_context(environment.pinned(threads, deterministic))
            channel = ControlChannel(self.device, timeout)
            undo.callback(channel.close)
            self.rank, self.world_size = channel.rank, channel.size
            ignored = [ignore_buffers] if isinstance(ignore_buffers, str) else ignore_buffers
            engine = self._engine = Engine(self.model, self.device, channel, self.seed, self.shards, ignored)
            undo.callback(engine.gradients.close)
            engine.overlap = self.device.type == "cuda" if overlap is None else overlap
            engine.compare_data = compare_data
            arguments = {"seed": seed, "shards": shards, "overlap": engine.overlap, "shared_memory": shared_memory}
            facts = [f"{name}={value}" for name, value in arguments.items()]
            tensors = models.stored_tensors(self.model)
            engine.require_equal(facts + environment.essential(self._environment) + models.layout(tensors))
            channel.find_hosts()
            if self.device.type == "cpu":
                environment.warn_of_processors(channel.collect(self._environment["processor"]))
            models.broadcast(tensors, self.device, channel)
            channel.set_payload_size(engine.payload, shared_memory, self.device.type == "cpu" and not engine.overlap)
            self._undo = undo.pop_all()
        engine.owner = self  # loaders keep the run alive
        engine.streams.reseed("start")
        engine.own_generators.note()
        misuse.register(engine)
        atexit.register(_wait_at_exit, weakref.ref(channel), os.getpid())

    @property
    def step(self) -> int:
        """How many steps have finished, counting those before a resume."""
        return self._engine.step

    def loader(self, dataset: Any, batch_size: int | None = None, *, name: str | None = None, **options: Any) -> Loader:
        """Steps over global batches of the whole dataset. Takes DataLoader's options, with samplers that ignore ranks.

        Loaders of one `name` count their epochs together, and share a place in a saved state. Without one, those do
        that have the same dataset and batch size.
        """
        if not self._engine.has_loader and not self.step:
            self._engine.own_generators.note()
        self._engine.has_loader = True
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

        That loop gets one more iteration, with `step.verifying` set. The training's result does not change.
        """
        self._engine.require_idle("run.verify was called")
        self._engine.verify_next = True

    def state_dict(self) -> dict[str, int | str]:
        """Where the run stands, in plain values that serve for all ranks. The model and optimizer are not in it."""
        self._engine.require_idle("run.state_dict was called", also_closed=True)
        self._engine.doubts.report()
        return {
            "format": FORMAT,
            "seed": self.seed,
            "shards": self.shards,
            "step": self.step,
            "loaders": json.dumps(self._position(), sort_keys=True, separators=(",", ":")),
            "environment": json.dumps(self._environment | self._engine.precisions),
        }

    def _position(self) -> dict[str, Any]:
        engine = self._engine
        if engine.cursors.loaded:
            return engine.cursors.loaded
        stack = control_flow.stack()
        around, over_steps = engine.cursors.loop_around_save(stack, engine.streams.epoch_loops)
        skipped = draws.after_save(around) if around else draws.AfterSave()
        if skipped.goes_on and not over_steps:
            engine.cursors.moves_on(stack)
        loop, is_open = engine.cursors.interrupted(stack)
        # What the body of a `for` loop has drawn is forgotten at its next step, and may differ by rank.
        with_draws = not (loop and is_open and loop.by_for)
        position = engine.cursors.state(stack) | engine.own_generators.state()
        position |= engine.streams.state(self.step, loop.top if loop else None, not is_open, with_draws)
        # A step's seeding undoes what earlier draws moved, and nothing before the first step can stand in for a draw.
        shifts = skipped.feeds if over_steps else skipped.shifts
        position |= {"skipped": [shifts, skipped.feeds]} if shifts or skipped.feeds else {}
        step, calls = engine.maps
        return position | ({"maps": calls} if calls and step == self.step and with_draws else {})

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Go on from a state that was saved on any number of ranks. Loaders may be made before or after.

        Without `strict`, a resume that cannot have the bits of a run that never stopped warns and goes on.
        """
        engine = self._engine
        engine.require_idle("run.load_state_dict was called")
        if (version := state.get("format")) not in (1, FORMAT):
            raise ExactError(f"this instep reads states of format 1 and {FORMAT}, and this one's is {version!r}")
        for name, own in {"shards": self.shards, "seed": self.seed}.items():
            if state[name] != own:
                raise ExactError(
                    f"the state was saved with {name}={state[name]}, and this run has {name}={own}, which changes the "
                    f"results. Pass {name}={state[name]}, which works on any number of ranks, or load no state"
                )
        saved = json.loads(state["environment"])
        engine.saved_precisions = {name: saved.pop(name) for name in engine.precisions if name in saved}
        engine.precisions |= engine.saved_precisions
        changes = environment.warn_of_changes(saved, self._environment, stacklevel=2)
        step, position = int(state["step"]), json.loads(state["loaders"])
        engine.doubts.clear()
        engine.loop_entries.stop()
        engine.cursors.load(position, version == 1, not changes, strict)
        between_epochs = step > 0 and not (position["latest"] and engine.cursors[position["latest"]].position)
        if version == 1 and between_epochs:
            position["key"] = "before", step
        engine.own_generators.load(position, between_epochs)
        engine.step, engine.maps = step, (step, position.get("maps", 0))
        engine.monitor.restart()
        engine.streams.load(step, position)

    def close(self) -> None:
        """Release the run's groups and hooks, and unpin torch's settings. Not needed at the end of a script."""
        self._engine.closed = True
        misuse.unregister(self._engine)
        self._engine.loop_entries.stop()
        self._undo.close()
        if sys.exception() is None:
            self._engine.doubts.report()
            misuse.require_not_bypassed(self._engine)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (
            isinstance(error, Exception)
            and not isinstance(error, SharedError)
            and not self._engine.channel.has_reported
        ):
            self._engine.channel.report_failure(f"raised {describe(error)}")
        self.close()


def _own(device: torch.device) -> torch.device:
    if device.type == "cuda" and device.index is None:
        # A launcher may show each rank only its own GPU.
        local = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        return torch.device("cuda", local if torch.cuda.device_count() > 1 else 0)
    return device


def _wait_at_exit(reference: "weakref.ref[ControlChannel]", process: int) -> None:
    if (channel := reference()) and os.getpid() == process:
        channel.wait_for_report()
