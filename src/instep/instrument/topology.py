"""Which ranks should agree: on the values of each parameter, and on each batch. This module imports no torch.

What wrappers and DTensor placements declare comes first. Where nothing is declared, the activations that ranks
exchange and digests of values decide.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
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


class Exchange(Struct, frozen=True, array_like=True, tag=True):
    """A collective, a send or a receive before the end of the first optimizer step, other than DDP's and FSDP's."""

    carries: Literal["activations", "stage", "other"]  # "stage": what one stage of a pipeline passes to the next
    op: str
    ranks: Ranks  # the group, or the peer of a send or a receive
    shape: tuple[int, ...] = ()
    during: Literal["forward", "backward", "other"] = "forward"  # the first is within the call of a module
    library: Literal["", "dtensor", "context_parallel", "pipelining"] = ""  # the part of torch that issued it


def stage_peers(exchanges: Iterable[Exchange]) -> set[int]:
    """The neighbouring stages: activations go one way, and their gradients the other."""
    passed = [each for each in exchanges if each.carries == "stage"]
    sent, received = ({each.ranks[0] for each in passed if each.op == op} for op in ("send", "recv"))
    return sent & received | {each.ranks[0] for each in passed if each.library}


def connected(ranks: Iterable[int], links: Iterable[Collection[int]]) -> dict[int, Ranks]:
    """For each rank, all that it reaches through links, in ascending order. A link joins any number of ranks."""
    groups = {rank: [rank] for rank in ranks}
    for link in links:
        found = {id(group): group for rank in link if (group := groups.get(rank))}
        largest, *others = sorted(found.values(), key=len, reverse=True) or [[]]
        for group in others:
            largest += group
            groups |= dict.fromkeys(group, largest)
    ordered = {key: tuple(sorted(group)) for key, group in {id(each): each for each in groups.values()}.items()}
    return {rank: ordered[id(group)] for rank, group in groups.items()}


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
    draws: Sequence[int] = ()  # the generators' states at each draw of the first iteration
    exchanges: Sequence[Exchange] = ()  # in order
    input_rows: Collection[int] = ()  # how many samples or tokens the model's inputs have
    sequence_positions: Collection[int] = ()  # those that the model got, if it got only some of the loaded batch

    @property
    def gradient_groups(self) -> list[GradientGroup]:
        return [group for layout in self.layouts for group in layout.gradient_groups]

    def activations_with(self, rank: int) -> list[Exchange]:
        return [each for each in self.exchanges if each.carries == "activations" and rank in each.ranks]


class Topology(Struct, frozen=True):
    """Each rank is in one group of each kind. Groups and their ranks are in ascending order."""

    data_parallel: tuple[Ranks, ...]  # they do the same work on other samples, so their random streams should differ
    model_parallel: tuple[Ranks, ...]  # they work on one batch together: as stages, or on parts of layers or sequences
    same_batches: tuple[Ranks, ...]  # they were seen to get the same batches
    same_inputs: tuple[Ranks, ...]  # they sum partial results of a layer, or attend across slices of one sequence
    pipelines: tuple[Ranks, ...]
    readers: Ranks  # those that a training loader feeds
    parameters: dict[int, dict[str, ParameterLayout]]  # by rank and name

    @classmethod
    def of(cls, evidence: Sequence[RankEvidence]) -> "Topology":
        model_parallel = _groups(evidence, _work_on_one_batch)
        # Meshes number their ranks in order, so ranks at the same index of their groups hold the same part.
        index = {rank: at for group in model_parallel for at, rank in enumerate(group)}
        return cls(
            data_parallel=_groups(evidence, lambda a, b: index[a.rank] == index[b.rank] and _train_together(a, b)),
            model_parallel=model_parallel,
            same_batches=_groups(evidence, _have_same_batches),
            same_inputs=_groups(evidence, lambda a, b: _split_a_layer(a, b) or _split_a_sequence(a, b)),
            pipelines=_groups(evidence, _are_stages),
            readers=tuple(each.rank for each in evidence if each.batches),
            parameters={
                each.rank: dict(pair for layout in each.layouts for pair in layout.parameters) for each in evidence
            },
        )

    @property
    def largest_group(self) -> Ranks:
        """Under model parallelism each data-parallel group gets the same data, so one stands for all."""
        return max(self.data_parallel, key=lambda group: (len(group), group[0] in self.readers), default=())

    @property
    def unexplained(self) -> Ranks:
        """Ranks that neither work with a rank of the largest group nor get the same batches as one."""
        ranks = [rank for group in self.data_parallel for rank in group]
        groups = connected(ranks, (*self.model_parallel, *self.same_batches, self.largest_group))
        return tuple(sorted(rank for rank in ranks if self.largest_group[0] not in groups[rank]))

    def data_parallel_group(self, rank: int) -> Ranks:
        return next((group for group in self.data_parallel if rank in group), (rank,))

    def should_share_batches(self, one: int, other: int) -> bool:
        """Whether the two hold different parts of one model, or of one batch."""
        together = any(one in group and other in group for group in (*self.model_parallel, *self.same_batches))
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
    links = ((one.rank, other.rank) for one, other in combinations(evidence, 2) if related(one, other))
    return tuple(sorted({*connected((each.rank for each in evidence), links).values()}))


def _work_on_one_batch(one: RankEvidence, other: RankEvidence) -> bool:
    if _are_stages(one, other) or _split_a_layer(one, other) or _split_a_sequence(one, other):
        return True
    if not (exchanges := one.activations_with(other.rank)):
        return False
    same_weights, same_batches = _hold_same_weights(one, other), _have_same_batches(one, other)
    if _exchange_with_experts(one, other):
        # Experts serve the tokens of different batches, unless the ranks each keep a part of one batch.
        same_work = _begin_alike(one.inputs, other.inputs) and (
            _begin_alike(one.losses, other.losses) or one.draws != other.draws
        )
        return same_batches and not same_work
    if any(map(_may_carry_a_sequence, exchanges)):
        return same_batches or not (one.batches and other.batches)  # without loaders, slices show no common batch
    return same_batches and not (same_weights or _share_a_wrapper(one, other))


def _are_stages(one: RankEvidence, other: RankEvidence) -> bool:
    return other.rank in stage_peers(one.exchanges) and not _share_a_wrapper(one, other)


def _split_a_layer(one: RankEvidence, other: RankEvidence) -> bool:
    """They add up partial results for each sample, without having gathered each other's samples first."""
    first = next((each for each in one.activations_with(other.rank) if each.during != "backward"), None)
    if not first or first.op not in ("all_reduce", "reduce_scatter") or _share_a_wrapper(one, other):
        return False
    has_samples = len(first.shape) > 2 or any(rows in one.input_rows for rows in first.shape[:1])
    return has_samples and (_have_same_batches(one, other) or not _have_reduced_gradients(one, other))


def _split_a_sequence(one: RankEvidence, other: RankEvidence) -> bool:
    mine, theirs = one.sequence_positions, other.sequence_positions
    if not (mine and theirs and {*mine}.isdisjoint(theirs)) or _exchange_with_experts(one, other):
        return False
    return any(map(_may_carry_a_sequence, one.activations_with(other.rank)))


def _may_carry_a_sequence(exchange: Exchange) -> bool:
    """A gather of one vector for each sample, as for a contrastive loss, does not."""
    is_gather = exchange.op == "all_gather" and (len(exchange.shape) > 2 or exchange.library == "context_parallel")
    return exchange.during == "forward" and (is_gather or exchange.op in ("all_to_all", "send", "recv"))


def _exchange_with_experts(one: RankEvidence, other: RankEvidence) -> bool:
    return {each.op for each in one.activations_with(other.rank)} == {"all_to_all"} and not _hold_same_weights(
        one, other
    )


def _share_a_wrapper(one: RankEvidence, other: RankEvidence) -> bool:
    return any(other.rank in group.ranks for group in one.gradient_groups)


def _hold_same_weights(one: RankEvidence, other: RankEvidence) -> bool:
    """During the forward pass, when FSDP has gathered its shards."""
    if any(group.sharded for group in one.gradient_groups):
        return all(other.rank in group.ranks for group in one.gradient_groups)
    return one.stepped_weights is not None and one.stepped_weights == other.stepped_weights


def _have_reduced_gradients(one: RankEvidence, other: RankEvidence) -> bool:
    """For ranks with different batches, whose gradients are not equal otherwise."""
    return _hold_same_weights(one, other) or bool(one.first_gradients & other.first_gradients)


def _train_together(one: RankEvidence, other: RankEvidence) -> bool:
    if _share_a_wrapper(one, other) or _exchange_with_experts(one, other):
        return True
    if not one.gradient_groups and _hold_same_weights(one, other):
        return True
    same_batches = _have_same_batches(one, other)
    # Equal gradients from different data have been reduced, as those of the layers around parallel experts are.
    if not same_batches and one.first_gradients & other.first_gradients:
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
