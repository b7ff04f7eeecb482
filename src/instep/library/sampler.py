"""`DistributedSampler` without its traps."""

import operator
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from instep.library import ranks
from instep.library.distribute import refuse_second_division
from instep.library.errors import ExactError
from instep.library.permutation import Permutation
from instep.library.sampler_iteration import SamplerIteration
from instep.torch_compat import training as internals

FORMAT = 1
_FIRST_BLOCK, _BLOCK = 256, 8192

_trained: Counter[str] = Counter()  # how many iterations have trained, for samplers that are alike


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
        self._made_at = sys._getframe(1).f_lineno
        self._epoch = 0
        self._start = 0  # how many samples of this epoch all ranks together had used before a resume
        self._chosen = (0, 0)  # the epoch and start that the script set last
        self._reading: SamplerIteration | None = None
        self._ahead: bool | None = None  # whether something read ahead in earlier iterations
        self._looked = False  # whether the iteration before the latest was only a peek
        self._pickled = (0, False)  # the samples given and whether that was an epoch, where this is a copy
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
        self._move_to(operator.index(epoch))
        self._chosen = self._epoch, self._start

    def __len__(self) -> int:
        """That of a whole epoch, also after a resume, so that schedules computed from it do not change."""
        return len(self._positions(0))

    def __iter__(self) -> Iterator[int]:
        refuse_second_division(self, "instep.Sampler")
        earlier = self._reading
        if was_read := self._was_read() or bool(earlier and earlier.is_joint_training() and earlier.is_begun_again()):
            self._move_to(self._epoch + 1)
        self._looked = self._reading is not None and not was_read
        iteration = self._reading = SamplerIteration(self, self._ahead, self._require_same_epoch)
        order = Permutation(self._length, (self.seed, "order", self._epoch)) if self.shuffle else None
        positions, size = self._positions(self._start), _FIRST_BLOCK
        is_compared = not (self.pad or self.drop_last)  # uneven shares would get there at different times
        try:
            while positions:
                block, positions, size = positions[:size], positions[size:], _BLOCK
                indices = np.arange(block.start, block.stop, block.step) % self._length
                for index in (order.at(indices) if order else indices).tolist():
                    if iteration.before_model:
                        iteration.look_for_model()
                    iteration.given += 1
                    yield index
                if not (is_compared or iteration.has_stepped()) and (is_compared := iteration.is_joint_training()):
                    self._require_same_epoch("without a step")
            iteration.finished = True
        finally:
            iteration.end()

    def state_dict(self, consumed: int | None = None) -> dict[str, int]:
        """The same on all ranks. Samples that a DataLoader's workers fetched ahead do not count as used.

        `consumed` is how many samples this rank has used of the current iteration. It is needed if something other than
        a plain DataLoader reads ahead.
        """
        if consumed is None:
            consumed = self._reading.consumed() if self._reading else self._pickled[0]
        epoch, position = self._epoch, self._start + consumed * self.num_replicas
        if consumed and consumed >= len(self._positions(self._start)):
            epoch, position = epoch + 1, 0
        return {"format": FORMAT, "seed": self.seed, "length": self._length, "epoch": epoch, "position": position}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next iteration yields the rest of the saved epoch, on any number of ranks."""
        for name, own in {"format": FORMAT, "seed": self.seed, "length": self._length}.items():
            if state.get(name) != own:
                raise ValueError(f"cannot resume: the saved {name} is {state.get(name)}, and this sampler's is {own}")
        self._epoch, self._start = self._chosen = state["epoch"], state["position"]
        self._reading, self._pickled = None, (0, False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_made_at": 0, "_chosen": (0, 0), "_ahead": None, "_looked": False} | state)
        if "_pickled" not in state:  # from instep 0.1
            old, self._reading = state["_reading"], None
            self._pickled = (old.given, old.finished) if old else (0, False)

    def __getstate__(self) -> dict[str, Any]:
        given = self._reading.given if self._reading else self._pickled[0]
        return {**vars(self), "_reading": None, "_pickled": (given, self._was_read())}

    def _move_to(self, epoch: int) -> None:
        if epoch != self._epoch or self._was_read():
            self._start = 0
        if self._reading:
            self._ahead = self._reading.is_ahead()
        self._epoch, self._reading, self._pickled = epoch, None, (0, False)

    def _positions(self, start: int) -> range:
        replicas, left = self.num_replicas, self._length - start
        extra = -(left % replicas) if self.drop_last else -left % replicas if self.pad else 0
        return range(start + self.rank, self._length + extra, replicas)

    def _was_read(self) -> bool:
        """A peek at some batches, or a pass without gradients, is no epoch: scripts make those on one rank only."""
        iteration = self._reading
        if iteration is None:
            return self._pickled[1]
        if not ranks.joined() or ranks.world_size() == 1:
            return self._looked or not iteration.is_a_peek()
        return (iteration.trains and iteration.is_whole()) or iteration.has_stepped()

    def _require_same_epoch(self, occasion: str = "") -> None:
        """At an iteration's first step. Through the store, so that no rank waits for another."""
        if not (self.shuffle and ranks.joined() and ranks.world_size() > 1 and self.num_replicas > 1):
            return
        alike = f"{self.seed} {self._length} {self.num_replicas} {self._chosen} {self._made_at} {occasion}"
        _trained[alike] += 1
        key = f"instep sampler {os.environ.get('TORCHELASTIC_RESTART_COUNT')} {alike} {_trained[alike]}"
        epoch, rank = str(self._epoch), ranks.rank()
        other_epoch = epoch
        with suppress(RuntimeError):  # a store that cannot do this, or has gone
            first = internals.default_store().compare_set(key, "", f"{epoch} {rank}")
            other_epoch, _, other_rank = first.decode().partition(" ")
        if other_epoch != epoch:
            raise ExactError(
                f"rank {rank} trains on epoch {epoch} of an instep.Sampler and rank {other_rank} on epoch "
                f"{other_epoch}, so some samples are repeated and others skipped. One of them has read the whole "
                "loader alone, which counts as an epoch: do that under torch.no_grad(), or call set_epoch before "
                "each loop that trains"
            )
