"""One global batch, as the script sees it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from instep.exact.errors import ExactError
from instep.exact.loading import LoadRequest, Piece, Shards
from instep.exact.order import Cursor
from instep.exact.replica import Replica


class BatchInfo(NamedTuple):
    """What a rank knows of a global batch besides its own shards."""

    position: int
    digest: str
    sizes: list[int]  # of every shard
    spare: Piece  # another rank's shard, for `run.verify`
    spare_shard: int
    pieces: Sequence[Piece] = ()  # every shard, if it may have to be compared
    content: str = ""  # a digest of all of them, if they were loaded


class StepSource(Protocol):
    """What a step needs of its loader."""

    shards: Shards

    @property
    def engine(self) -> Replica: ...

    @property
    def name(self) -> str: ...

    @property
    def cursor(self) -> Cursor: ...

    def shard_loop(self, step: "Step") -> Iterator[Any]: ...


class Step:
    """Iterate it to get this rank's shards, of which there may be none. When that loop ends, gradients are global.

    Iterating it again is another shard loop over the same shards with a gradient of its own, as a GAN needs.
    """

    def __init__(self, loader: StepSource, label: BatchInfo, batches: list[Any]) -> None:
        self.epoch, self.position = loader.cursor.epoch, label.position
        self.samples = sum(label.sizes)  # of the global batch
        self.shard: int | None = None  # the one that is running
        self.verifying = False  # whether that one is being recomputed for `run.verify`, and counts for nothing
        self._loader, self._label, self._batches = loader, label, batches
        self._number: int | None = None  # in the whole run
        self._shard_loops = 0
        self._looked_at = False  # then the script may hold something for each of its shards, and none for one more
        self._totals: tuple[float | Tensor, float | Tensor] | None = None
        self._failure: str | None = None

    def __iter__(self) -> Iterator[Any]:
        return self._loader.shard_loop(self)

    @property
    def shards(self) -> int:
        """How many the global batch has."""
        return len(self._label.sizes)

    @property
    def batches(self) -> list[Any]:
        """This rank's, to look at before the loop over them."""
        self._looked_at = True
        return self._batches

    @property
    def spare_shard(self) -> int:
        """The one that this rank would repeat for `run.verify`. It has one even if it has no shard of its own."""
        return self._label.spare_shard

    def spare_batch(self) -> Any:
        return self._loader.shards.load_apart(LoadRequest(None, [self._label.spare]))[1][0]

    @property
    def loss(self) -> Tensor:
        """The weighted mean of the latest shard loop's losses over the global batch. The same on all ranks."""
        total, weight = self._finished()
        return (total / weight).to(self._loader.engine.loss_dtype)

    @property
    def weight(self) -> Tensor:
        """The sum of their weights."""
        return self._finished()[1]

    def _finished(self) -> tuple[Tensor, Tensor]:
        if self._totals is None:
            raise ExactError(self._failure or "a step's loss is known only after the loop over its shards has ended")
        total, weight = (torch.as_tensor(each, device=self._loader.engine.device) for each in self._totals)
        return total, weight

    def _count(self) -> None:
        """From here on, a saved state goes on after this step."""
        if self._number is None:
            engine, cursor = self._loader.engine, self._loader.cursor
            self._number, engine.step = engine.step, engine.step + 1
            cursor.counted += 1
            engine.end_resume()
            if cursor.epoch == self.epoch:
                cursor.position, cursor.digest = self.position + 1, self._label.digest
