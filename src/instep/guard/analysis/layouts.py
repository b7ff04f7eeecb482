"""What the ranks' groups and autograd graphs say of a parameter that began equal on two ranks: copies, or shards?

A region is a part of the autograd graph between collectives. Within one, the ranks either all compute with whole
features, or each with its own slice of them. So a region holds copies only, or shards.
"""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from instep.guard.events import OptimizerLayout, PossibleCopy
from instep.instrument.topology import Ranks, connected


class PairHistory(NamedTuple):
    """What the values of a set's parameters have shown on two ranks, by index."""

    began_different: set[int]
    began_zero: set[int]
    proven: set[int]  # they had equal weights and equal gradients


class Layouts:
    def __init__(self, world: int) -> None:
        self.buffers: dict[int, int] = {}  # see `OptimizerLayout.buffers`
        self._world = world
        self._by_rank: defaultdict[int, list[OptimizerLayout]] = defaultdict(list)
        self._by_set: dict[tuple[int, int], OptimizerLayout] = {}  # by rank and key

    def add(self, rank: int, layout: OptimizerLayout) -> None:
        self._by_rank[rank].append(layout)
        self._by_set |= {(rank, key): layout for key in layout.parameters}
        self.buffers |= layout.buffers
        for derived in ("_pipelines", "_model_parallel"):
            vars(self).pop(derived, None)

    @property
    def has_all_ranks(self) -> bool:
        return len(self._by_rank) == self._world

    @property
    def is_one_split_model(self) -> bool:
        """Whether all ranks train one model, and every parameter is known for a shard unless it is compared."""
        layouts = [layout for own in self._by_rank.values() for layout in own]
        if not (self.has_all_ranks and all(layout.is_complete for layout in layouts)):
            return False
        links = {*self._model_parallel.values(), *(ranks for layout in layouts for ranks in layout.declared)}
        return len(connected(range(self._world), links)[0]) == self._world

    @property
    def left_out(self) -> int:
        """The most tensors that a rank trains and cannot have compared."""
        return max((sum(layout.left_out for layout in own) for own in self._by_rank.values()), default=0)

    def parameter(self, rank: int, key: int, index: int) -> PossibleCopy:
        return self._by_set[rank, key].parameters[key][index]

    def is_stage(self, rank: int) -> bool:
        return any(layout.stages for layout in self._by_rank[rank])

    def are_stages(self, one: int, other: int) -> bool:
        return one != other and other in self._pipelines[one]

    def is_declared(self, key: int, index: int, one: int, other: int) -> bool:
        return other in self._by_set[one, key].declared[self.parameter(one, key, index).declared]

    def hold_copies(self, key: int, index: int, one: int, other: int, history: PairHistory) -> bool | None:
        """None if it cannot be told."""
        if index in history.proven:
            return True
        if other not in self._model_parallel[one]:  # data-parallel replicas, if they hold the same part of the model
            is_same_part = self._model_parallel[one].index(one) == self._model_parallel[other].index(other)
            return is_same_part and (None if history.began_different else True)
        if self._pipelines[one].index(one) != self._pipelines[other].index(other):
            return False
        layout = self._by_set[one, key]
        by_hand, by_dtensor = (any(other in each for each in links) for links in (layout.by_hand, layout.by_dtensor))
        if by_dtensor and not by_hand and all(self.is_declared(key, at, one, other) for at in history.began_different):
            return True  # every shard is a DTensor
        return _by_region(layout, layout.parameters[key], index, history) if by_hand or by_dtensor else False

    @cached_property
    def _pipelines(self) -> dict[int, Ranks]:
        links = ((rank, *layout.stages) for rank, own in self._by_rank.items() for layout in own)
        return connected(range(self._world), links)

    @cached_property
    def _model_parallel(self) -> dict[int, Ranks]:
        own = ((rank, layout) for rank, layouts in self._by_rank.items() for layout in layouts)
        links = {
            ranks if rank in ranks else (rank, *ranks) for rank, each in own for ranks in each.by_hand + each.by_dtensor
        }
        return connected(range(self._world), links | {*self._pipelines.values()})


def _by_region(
    layout: OptimizerLayout, parameters: list[PossibleCopy], index: int, history: PairHistory
) -> bool | None:
    parameter = parameters[index]
    if parameter.region is None:
        return None
    region = {at for at, each in enumerate(parameters) if each.region == parameter.region}
    if shards := region & history.began_different:
        # A normalization layer that is narrower than the shards beside it serves each of the rank's heads in turn.
        widths = {size for at in shards for size in parameters[at].shape}
        return parameter.is_alone and len(shards) > 1 and parameter.shape[0] not in widths
    matrices = {at for at in region - history.proven if len(parameters[at].shape) > 1}
    if parameter.region in layout.outer and not matrices & history.began_zero:
        return True
    if matrices:
        return None  # experts or shards that every rank drew from the same seed, or set to zero, look like this
    return True if region & history.proven or history.began_different else None
