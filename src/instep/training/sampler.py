"""`DistributedSampler` without its traps."""

import operator
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DistributedSampler

from instep.torch_internals import training as internals
from instep.training import ranks
from instep.training.permutation import Permutation

FORMAT = 1
_FIRST_BLOCK, _BLOCK = 256, 8192


class Sampler(DistributedSampler[int]):
    """Deals one shuffle of the dataset to the ranks, in constant memory. Each iteration is a new epoch.

    The order does not depend on the world size. `pad=False` is for evaluation: each sample comes exactly once, and so
    some ranks get one fewer.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        pad: bool = True,
    ) -> None:
        self.dataset = dataset  # type: ignore[assignment]
        self._num_replicas, self._rank = num_replicas, rank
        self.shuffle, self.seed, self.drop_last, self.pad = shuffle, operator.index(seed), drop_last, pad
        self._length = len(dataset)
        self._epoch = 0
        self._start = 0  # how many samples of this epoch all ranks together had used before a resume
        self._reading: _Reading | None = None
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"rank {self.rank} is not one of {self.num_replicas} replicas")

    # Read on use, since frameworks build samplers before they start the process group.
    @property
    def rank(self) -> int:  # type: ignore[override]
        return ranks.rank() if self._rank is None else self._rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return ranks.world_size() if self._num_replicas is None else self._num_replicas

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return self._positions(0).stop

    @property
    def epoch(self) -> int:  # type: ignore[override]
        """The epoch under way, or the one that a resumed or new sampler starts with."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Never needed; it chooses the next iteration's epoch. A place loaded within that epoch is kept."""
        if epoch != self._epoch or self._was_read():
            self._start = 0
        self._epoch, self._reading = operator.index(epoch), None

    def __len__(self) -> int:
        """That of a whole epoch, also after a resume, so that schedules computed from it do not change."""
        return len(self._positions(0))

    def __iter__(self) -> Iterator[int]:
        if self._was_read():
            self.set_epoch(self._epoch + 1)
        reading = self._reading = _Reading(_optimizer_steps().count, internals.prefetching_consumer(self))
        reading.trains = torch.is_grad_enabled()
        order = Permutation(self._length, (self.seed, "order", self._epoch)) if self.shuffle else None
        positions, size = self._positions(self._start), _FIRST_BLOCK
        try:
            while positions:
                block, positions, size = positions[:size], positions[size:], _BLOCK
                indices = np.arange(block.start, block.stop, block.step) % self._length
                for index in (order.at(indices) if order else indices).tolist():
                    reading.given += 1
                    yield index
            reading.finished = True
        finally:
            reading.steps_at_end = _optimizer_steps().count

    def state_dict(self, consumed: int | None = None) -> dict[str, int]:
        """The same on all ranks. Samples that a DataLoader's workers fetched ahead do not count as used.

        `consumed` is how many samples this rank has used of the current iteration. Pass it if something other than a
        plain DataLoader reads ahead.
        """
        if consumed is None:
            consumed = self._reading.consumed() if self._reading else 0
        epoch, position = self._epoch, self._start + consumed * self.num_replicas
        if consumed and consumed >= len(self._positions(self._start)):
            epoch, position = epoch + 1, 0
        return {"format": FORMAT, "seed": self.seed, "length": self._length, "epoch": epoch, "position": position}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next iteration yields the rest of the saved epoch, on any number of ranks."""
        for name, own in {"format": FORMAT, "seed": self.seed, "length": self._length}.items():
            if state.get(name) != own:
                raise ValueError(f"cannot resume: the saved {name} is {state.get(name)}, and this sampler's is {own}")
        self._epoch, self._start, self._reading = state["epoch"], state["position"], None

    def __getstate__(self) -> dict[str, Any]:
        reading = self._reading and _Reading(0, None, self._reading.given, self._was_read())
        return {**vars(self), "_reading": reading}

    def _positions(self, start: int) -> range:
        replicas, left = self.num_replicas, self._length - start
        extra = -(left % replicas) if self.drop_last else -left % replicas if self.pad else 0
        return range(start + self.rank, self._length + extra, replicas)

    def _was_read(self) -> bool:
        """A look at some batches, or a pass without gradients, is no epoch: scripts make those on one rank only."""
        reading = self._reading
        if reading is None:
            return False
        if not ranks.joined() or ranks.world_size() == 1 or (reading.trains and reading.is_whole()):
            return True
        ended = reading.steps_at_end is not None and (reading.consumer is None or not reading.finished)
        return reading.steps_at_start != (reading.steps_at_end if ended else _optimizer_steps().count)


@dataclass
class _Reading:
    """One iteration."""

    steps_at_start: int
    consumer: internals.Consumer | None
    given: int = 0
    finished: bool = False
    steps_at_end: int | None = None
    trains: bool = True

    def is_whole(self) -> bool:
        """Workers that read ahead can finish an iteration of which the script has seen one batch."""
        return self.finished and (self.consumer is None or not self.consumer.is_behind())

    def consumed(self) -> int:
        if self.consumer is None or self.is_whole():
            return self.given
        if self.consumer.batch_size is None:
            raise ValueError(
                "loader workers read ahead through a custom batch sampler, so this sampler cannot tell which samples "
                "were used: pass their number on this rank as state_dict(consumed=...)"
            )
        return min(self.consumer.batches() * self.consumer.batch_size, self.given)


class _StepCounter:
    count = 0

    def __call__(self, *arguments: object) -> None:
        if not internals.is_tracing():
            self.count += 1


@cache
def _optimizer_steps() -> _StepCounter:
    counter = _StepCounter()
    register_optimizer_step_post_hook(counter)
    return counter
