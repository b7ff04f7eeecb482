"""Which ranks should agree: on the values of each parameter, and on each batch. This module imports no torch.

What wrappers and DTensor placements declare comes first. Where nothing is declared, digests of values decide.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Literal

from msgspec import Struct

Ranks = tuple[int, ...]
LayoutSource = Literal[
    "ddp",
    "dtensor",
    "local",  # it differs between ranks on purpose: a flat shard, one that DDP ignores, or under local SGD
    "undeclared",
]


class ParameterLayout(Struct, frozen=True, array_like=True):
    source: LayoutSource
    replicas: Ranks = ()  # that should hold the same values as this rank, itself included, if that is declared


class GradientGroup(Struct, frozen=True, array_like=True):
    """DDP or FSDP reduces a model's gradients over these ranks."""

    ranks: Ranks
    sharded: bool = False  # it is FSDP


class ModelLayout(Struct, frozen=True, array_like=True, tag=True):
    """The event in which one rank tells what is declared of one model."""

    gradient_groups: tuple[GradientGroup, ...] = ()
    parameters: tuple[tuple[str, ParameterLayout], ...] = ()  # by name


@dataclass
class RankEvidence:
    """All that is known of one rank that trains. The numbers are digests, and any list may be empty."""

    rank: int
    layouts: Sequence[ModelLayout] = ()
    initial_weights: Sequence[int] = ()  # of each model, when it first ran
    stepped_weights: int | None = None  # after the first optimizer step
    first_gradients: set[int] = field(default_factory=set)  # of each matrix, at the first step, unless it is all zeros
    batches: Sequence[int] = ()  # from the training loaders
    inputs: Sequence[int] = ()  # of the first model call before each backward pass
    losses: Sequence[int] = ()

    @property
    def gradient_groups(self) -> list[GradientGroup]:
        return [group for layout in self.layouts for group in layout.gradient_groups]


class Topology(Struct, frozen=True):
    """Each rank is in one group of each kind. Groups and their ranks are in ascending order."""

    data_parallel: tuple[Ranks, ...]  # they train one model together, so their batches and random streams should differ
    same_batches: tuple[Ranks, ...]  # they were seen to get the same batches, as tensor-parallel ranks should
    parameters: dict[int, dict[str, ParameterLayout]]  # by rank and name

    @classmethod
    def of(cls, evidence: Sequence[RankEvidence]) -> "Topology":
        declared = {each.rank: dict(pair for layout in each.layouts for pair in layout.parameters) for each in evidence}
        return cls(_groups(evidence, _train_together), _groups(evidence, _have_same_batches), declared)

    @property
    def largest_group(self) -> Ranks:
        """Under model parallelism each data-parallel group gets the same data, so one stands for all."""
        return max(self.data_parallel, key=len, default=())

    @property
    def unexplained(self) -> Ranks:
        """Ranks that train other weights than the largest group, and on other data than any rank of it."""
        largest = set(self.largest_group)
        return tuple(sorted(rank for group in self.same_batches if largest.isdisjoint(group) for rank in group))

    def data_parallel_group(self, rank: int) -> Ranks:
        return next((group for group in self.data_parallel if rank in group), (rank,))

    def should_share_batches(self, one: int, other: int) -> bool:
        """Whether the two get the same batches because they hold different parts of one model."""
        together = any(one in group and other in group for group in self.same_batches)
        return together and other not in self.data_parallel_group(one)

    def replicas_of(self, parameter: str, rank: int) -> Ranks:
        """The ranks that should hold the same values of it as this one."""
        layout = self.parameters.get(rank, {}).get(parameter)
        if layout is None or layout.source == "undeclared":
            return self.data_parallel_group(rank)
        return layout.replicas or (rank,)


def _groups(
    evidence: Sequence[RankEvidence], related: Callable[[RankEvidence, RankEvidence], bool]
) -> tuple[Ranks, ...]:
    groups = {each.rank: frozenset([each.rank]) for each in evidence}
    for one, other in combinations(evidence, 2):
        if other.rank not in groups[one.rank] and related(one, other):
            joined = groups[one.rank] | groups[other.rank]
            groups |= dict.fromkeys(joined, joined)
    return tuple(sorted(tuple(sorted(group)) for group in set(groups.values())))


def _train_together(one: RankEvidence, other: RankEvidence) -> bool:
    if any(other.rank in group.ranks for group in one.gradient_groups):
        return True
    if one.stepped_weights is not None and one.stepped_weights == other.stepped_weights and not one.gradient_groups:
        return True
    # Equal gradients from different data have been reduced, as those of the layers around parallel experts are.
    same_batches = _have_same_batches(one, other)
    if one.first_gradients & other.first_gradients and not same_batches:
        return True
    # ZeRO steps a shard of the weights on each rank, and local SGD lets them diverge, but all start from the same.
    if not one.initial_weights or not _begin_alike(one.initial_weights, other.initial_weights):
        return False
    return not same_batches or (_begin_alike(one.losses, other.losses) and not one.gradient_groups)


def _have_same_batches(one: RankEvidence, other: RankEvidence) -> bool:
    """From their loaders, or as inputs to their models, as after a broadcast."""
    pairs = (one.batches, other.batches), (one.inputs, other.inputs)
    return any(ours and theirs and _begin_alike(ours, theirs) for ours, theirs in pairs)


def _begin_alike(ours: Sequence[int], theirs: Sequence[int]) -> bool:
    return all(one == other for one, other in zip(ours, theirs, strict=False))
