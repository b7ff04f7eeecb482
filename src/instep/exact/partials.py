"""One rank's part of the tree, summed gradient by gradient as backward produces them."""

from collections.abc import Iterable

from torch import Tensor

from instep.exact.pool import Pool
from instep.exact.tree import Move, ReductionPlan
from instep.torch_compat import training as internals


class Partials:
    """A stack of partial sums for each key. A shard that gives a key nothing is left out, which equals adding -0.0.

    Upper levels keep the tensors that autograd made. So four shards cost one copy and two gradients' worth of memory.
    """

    def __init__(self, plan: ReductionPlan, rank: int, pools: Iterable[Pool]) -> None:
        self._bottoms: list[dict[int, Tensor]] = [{} for _ in range(plan.slots[rank])]
        self._homes: list[dict[int, Tensor]] = [{} for _ in self._bottoms]
        for pool in pools:
            for home, views in zip(self._homes, pool.views, strict=False):
                home.update(views)
        self._levels: list[dict[int, Tensor]] = [{}]
        self._kept: list[int] = []  # keys whose sum is a tensor from the backward pass under way

    def begin(self, move: Move) -> None:
        self._levels[0], self._home = self._bottoms[move.slot], self._homes[move.slot]
        self._levels += [{} for _ in range(move.depth + 1 - len(self._levels))]
        self._move = move
        self._rest = self._levels[move.floor]
        self._passed = self._levels[move.floor + 1 : move.depth][::-1]

    def add(self, key: int, gradient: Tensor) -> None:
        """At most once for a key in a shard. The tensor is this object's from now on."""
        for level in self._passed:
            if key in level:
                gradient = level.pop(key).add_(gradient)
        if key in self._rest:
            self._rest[key].add_(gradient)
        elif self._move.floor == 0 and key in self._home:
            self._rest[key] = self._home[key].copy_(gradient)
        else:
            self._rest[key] = gradient
            self._kept.append(key)

    def add_all(self, gradients: dict[int, Tensor]) -> None:
        """As `add` for each. Where every level has all the keys, as is usual, one call does each level's additions."""
        if not all(gradients.keys() <= level.keys() for level in (*self._passed, self._rest)):
            for key, gradient in gradients.items():
                self.add(key, gradient)
            return
        sums = list(gradients.values())
        for level in self._passed:
            internals.add_all(earlier := list(map(level.pop, gradients)), sums)
            sums = earlier
        internals.add_all(list(map(self._rest.__getitem__, gradients)), sums)

    def own(self) -> None:
        """After a backward pass, when autograd has let go of what it made."""
        if self._kept:
            copy_shared(self._rest, self._kept)
            self._kept.clear()

    def end(self) -> None:
        """Do the shard's additions for the keys that it gave nothing."""
        for level in self._passed:
            while level:
                self.add(*level.popitem())
        self._kept.clear()

    def take(self) -> dict[int, Tensor]:
        """The whole sums, of a rank that is alone."""
        totals, self._bottoms, self._levels, self._rest = self._bottoms[0], [], [], {}
        return totals

    def used(self) -> set[int]:
        return set().union(*self._bottoms)

    def settle(self, pool: Pool, slots: slice = slice(None)) -> None:
        """Bring finished slots into the pool's buffers."""
        for bottom, views in list(zip(self._bottoms, pool.views, strict=False))[slots]:
            for key, view in views.items():
                held = bottom.get(key)
                if held is None:
                    view.fill_(-0.0)
                elif held is not view:
                    bottom[key] = view.copy_(held)


def copy_shared(gradients: dict[int, Tensor], keys: Iterable[int]) -> None:
    """Copy those whose memory has another owner.

    A CUDA graph returns every backward's gradients in one buffer, and autograd may give two parameters views of one.
    """
    for key in keys:
        if internals.shares_storage(gradients[key]):
            gradients[key] = gradients[key].clone()
