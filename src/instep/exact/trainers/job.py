"""What both frameworks share: an `Exact` for the length of one call, its steps, and its state in a checkpoint."""

import os
import warnings
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from instep.exact import pickling
from instep.exact.errors import ExactError, SharedError, some
from instep.exact.order import Cursor
from instep.exact.run import Exact
from instep.exact.step import Step
from instep.exact.trainers.double_counting import DoubleCounting
from instep.exact.trainers.effects import Record, SideEffects
from instep.library import ranks
from instep.library.fingerprint import fingerprint

FORMAT = 1
_CHECKED = ("seed", "step", "environment")  # of a state, by `Exact`
_FLASH_ATTENTION = "FLASH_ATTENTION_DETERMINISTIC"  # Transformers reads it; torch's setting does not reach that kernel
_COMPARED_ELEMENTS = 256  # of each parameter; another random initialisation differs in all of them
_KEPT_STATE = (
    "{} changes with each micro-batch, and keeps what earlier ones left there. Each rank would see only its own "
    "micro-batches: count by the trainer's global_step, and collect values with its `log`, in a list or in a "
    "torchmetrics metric. If it changes no result, pass its name in make_exact(trainer, ignore_buffers=[...])"
)
_OTHER_WEIGHTS = (
    "the initial values of {} differ between rank 0 and rank {}, so they were initialized without a common seed and "
    "would differ in the next run too. Call instep.seed(0) on every rank before making the model"
)


@dataclass(frozen=True)
class Options:
    seed: int | None
    share_evaluation: bool
    strict: bool
    threads: int
    deterministic: bool
    for_exact: dict[str, Any]


@dataclass
class TrainingPosition:
    """Where training stood after its latest optimizer step. It outlives a job, and can be saved at any moment."""

    step: int = 0
    cursor: Cursor = field(default_factory=Cursor)
    settings: dict[str, Any] = field(default_factory=dict)  # the seed, the shards and the environment
    evaluations: int = 0  # since that step

    def state(self) -> dict[str, Any]:
        return {"format": FORMAT, "step": self.step, "cursor": self.cursor.state(), **self.settings}


class Job:
    """One call of `train`, `fit` or an evaluation. It ends with `undo`."""

    def __init__(
        self,
        undo: ExitStack,
        options: Options,
        progress: TrainingPosition,
        model: nn.Module,
        owner: object,
        *,
        seed: int,
        world_size: int,
        accumulation: int | None,
        device: torch.device | None = None,
        counters: list[str] | None = None,
        ignored: tuple[str, ...] = (),
        skipped: Collection[str] = (),
    ) -> None:
        """`owner` holds the script's step functions. `accumulation` is None for a job that only evaluates.

        Of the owner's attributes, `counters` are added up, changes to `ignored` are allowed, and `skipped` are not
        looked at.
        """
        if ranks.world_size() != world_size:
            raise ExactError(
                f"{ranks.world_size()} processes were launched, and the trainer counts {world_size}, so each would "
                "train alone. On CPUs, pass use_cpu=True to Transformers; give Lightning as many devices as processes"
            )
        self.options, self.progress = options, progress
        initial = _initial_weights(model) if accumulation and world_size > 1 else None
        if options.deterministic and _FLASH_ATTENTION not in os.environ:
            os.environ[_FLASH_ATTENTION] = "1"
            undo.callback(os.environ.pop, _FLASH_ATTENTION, None)
        settings = {"threads": options.threads, "deterministic": options.deterministic, **options.for_exact}
        shards = world_size * (accumulation or 1)
        self._run = undo.enter_context(Exact(model, seed=seed, shards=shards, device=device, **settings))
        self.engine = self._run._engine
        self.engine.has_loader = True
        self.effects = SideEffects(
            owner, model, [*options.for_exact["ignore_buffers"], *ignored], counters or [], skipped
        )
        if world_size > 1:
            self.engine.before_collective = DoubleCounting(owner, self.effects.collected).before_collective
        self.cursor = Cursor()
        self._changed: set[str] = set()
        if initial:
            self._require_equal(initial)
        if accumulation:
            state = self._run.state_dict()
            progress.settings = {name: state[name] for name in ("seed", "shards", "environment")}
            self._run.verify()

    def refuse(self, problem: str, kind: type[ExactError] = SharedError) -> None:
        """Going on is safe, but gives other bits. A plain ExactError is for what one rank may find alone."""
        if self.options.strict:
            raise kind(f"{problem}. To resume without bitwise reproducibility, pass make_exact(trainer, strict=False)")
        warnings.warn(problem, stacklevel=1)

    def gather(self, place: str, value: Any) -> list[Any]:
        """Every rank's value. A small one travels with the synchronization, which on one host needs no collective."""
        channel, room = self.engine.channel, self.engine.payload
        if channel.size == 1:
            return [value]
        with channel.reporting_errors():
            packed = pickling.pack(value)
        rows = channel.synchronize(place, (packed if len(packed) <= room else b"").ljust(room, b"\0"))
        if not all(row[0] for row in rows):  # a pickle starts with another byte, and ends by itself
            rows = channel.collect(packed)
        return [value if rank == channel.rank else pickling.unpack(row) for rank, row in enumerate(rows)]

    def in_order(self, place: str, own: dict[int, Any]) -> list[Any]:
        """The values that the ranks hold for their micro-batches."""
        everyone = {index: value for each in self.gather(place, own) for index, value in each.items()}
        return [everyone[index] for index in sorted(everyone)]

    def reseed(self, *key: int | str) -> None:
        """For the script's draws outside micro-batches, which are then the same on all ranks and after a resume."""
        self.engine.streams.reseed(*key)

    def train(self, step: Step, function: Callable[[Any, Record], Tensor | None]) -> list[Record]:
        """Sum the gradients of `function`, which backpropagates a micro-batch and returns its loss.

        Afterwards every rank has all the micro-batches' records, and has replayed their effects.
        """
        engine, verifies = self.engine, self.engine.verify_next
        own: dict[int, Record] = {}
        repeated: dict[int, Record] = {}
        for batch in step:
            assert engine.current is not None and step.shard is not None
            recording = self.effects.recording(with_values=verifies, follows=bool(own) and not step.verifying)
            with engine.current.summing() as note_loss, recording as record:
                if step.verifying:  # a loss that reads what another micro-batch has collected then differs
                    self.effects.append(list(own.values())[-1:])
                loss = function(batch, record)
                note_loss(torch.zeros((), device=engine.device) if loss is None else loss)
            (repeated if step.verifying else own)[step.shard] = record
        records = list(own.values())
        if engine.channel.size > 1:
            filled = {shard: record.filled() for shard, record in own.items()}
            records = [Record(**each) for each in self.in_order(f"the end of step {engine.step - 1}", filled)]
        changed = {name for record in records for name in record.changed}
        if verifies:
            self._require_stateless(records, {shard: record.changed for shard, record in repeated.items()})
        elif not changed <= self._changed:
            self._run.verify()
        self._changed |= changed
        self.effects.replay(records, trains=True)
        return records

    def commit(self) -> None:
        """The optimizer has stepped."""
        self.cursor.restored = False
        self.progress.step, self.progress.cursor, self.progress.evaluations = self.engine.step, replace(self.cursor), 0

    def steps_in_epoch(self, cursor: Cursor) -> int:
        return -(-cursor.position // self.engine.shards)

    def start(self, step: int, epoch: int) -> None:
        """At the top of an epoch, without a saved state."""
        self.engine.step, self.cursor = step, Cursor(epoch)
        self.commit()

    def load(self, state: dict[str, Any] | None, accumulation_name: str) -> bool:
        """Whether there was a state to go on from."""
        if state is None:
            self.refuse(
                "the checkpoint was saved without make_exact, or holds only the weights, so it does not hold the "
                "position in the data. Load its weights into the model and start a new run"
            )
            return False
        if state.get("format") != FORMAT:
            raise SharedError(f"the checkpoint's state has format {state.get('format')!r}: update instep to read it")
        shards, world_size = state["shards"], self.engine.channel.size
        if shards != self.engine.shards:
            remedy = f"Set {accumulation_name}={shards // world_size}"
            raise SharedError(
                f"the checkpoint was trained with {shards} micro-batches a step, and ranks x {accumulation_name} is "
                f"now {self.engine.shards}, which changes the results. "
                + (f"Use a number of ranks that divides {shards}" if shards % world_size else remedy)
            )
        self._run.load_state_dict({**self._run.state_dict(), **{name: state[name] for name in _CHECKED}})
        self.cursor = Cursor.from_state(state["cursor"], state["environment"] == self.progress.settings["environment"])
        self.progress.step, self.progress.cursor, self.progress.evaluations = state["step"], replace(self.cursor), 0
        return True

    def _require_equal(self, initial: dict[str, str]) -> None:
        first, *others = self.gather("comparing the initial weights", initial)
        for rank, other in enumerate(others, 1):
            if names := [name for name in first if first[name] != other[name]]:
                self.refuse(_OTHER_WEIGHTS.format(some(names), rank))
                return

    def _require_stateless(self, records: list[Record], repeated: dict[int, dict[str, str]]) -> None:
        """An attribute that a micro-batch merely assigns gets the same value when that micro-batch is repeated."""
        kept = dict.fromkeys(
            name
            for each in self.gather("comparing a repeated micro-batch", repeated)
            for shard, changed in each.items()
            for name, digest in changed.items()
            if records[shard].changed.get(name, digest) != digest
        )
        if kept:
            raise SharedError(_KEPT_STATE.format(some(list(kept))))


def _initial_weights(model: nn.Module) -> dict[str, str]:
    plain = ((name, each) for name, each in model.named_parameters() if type(each) is nn.Parameter and not each.is_meta)
    return {name: fingerprint(each.detach().flatten()[:_COMPARED_ELEMENTS]) for name, each in plain}
