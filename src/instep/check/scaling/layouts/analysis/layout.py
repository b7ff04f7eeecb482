"""A guess at how the ranks' parameters fit into those of one process: as copies, shards, stages or experts."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

import numpy as np

from instep.check.scaling.analysis import NoVerdict
from instep.check.scaling.layouts import events, weights
from instep.check.scaling.layouts.analysis import grids, members
from instep.check.scaling.layouts.analysis.members import Match, Member
from instep.check.scaling.layouts.events import HeldParameter, Piece
from instep.instrument import sketches

Sections = tuple[int, ...]  # the sizes of the parts of a fused weight, each of which is sharded by itself
Axis = tuple[str, int]  # a pattern of modules, and the length of a dimension of their parameters that is sharded


@dataclass(frozen=True)
class Choices:
    """What only the forward pass can decide."""

    sections: Mapping[Axis, Sections] = field(default_factory=dict)
    order: int = 0  # of stages and experts


@dataclass(frozen=True)
class Part:
    """A piece, with what it was learned from."""

    piece: Piece
    held: HeldParameter
    target: HeldParameter
    shard: tuple[int, ...]  # which one it is, apart from FSDP's
    splits: dict[int, tuple[Axis, int]]  # by dimension, with the number of shards
    family: int | None

    @property
    def name(self) -> str:
        return self.target.paths[0]


class Layout:
    def __init__(
        self,
        ranks: Sequence[Sequence[HeldParameter]],
        reference: Sequence[HeldParameter],
        streams: Mapping[int, int],  # by rank, which batches it gets
        directory: str,  # of one process's initial weights
        choices: Choices = Choices(),
    ) -> None:
        self.ranks, self.reference, self.directory, self.choices = ranks, reference, directory, choices
        self._streams = streams
        self.matching = members.match(ranks, reference, choices.order)

    def choosing(self, choices: Choices) -> "Layout":
        return Layout(self.ranks, self.reference, self._streams, self.directory, choices)

    @cached_property
    def parts(self) -> list[Part]:
        """By rank and key. It raises NoVerdict if the parameters do not fit together."""
        for side, whose in ((self.matching.missing, "one process's"), (self.matching.extra, "the ranks'")):
            if side:
                raise NoVerdict(
                    f"{whose} `{side[0].path}` has no counterpart, so the sharding layout could not be inferred"
                )
        options = [list(_shardings(each)) for each in self.matching.matches]
        # A bias of zeros says nothing about which ranks hold copies, but its module's weight and other weights do.
        doubts: Counter[Hashable] = Counter()
        for one, found in zip(self.matching.matches, options, strict=True):
            for coordinates in (each[1] for each in found):
                for scope in _scopes(one, coordinates):
                    doubts[scope] += _doubts(one, coordinates)
        parts: dict[tuple[int, str], Part] = {}
        for one, found in zip(self.matching.matches, options, strict=True):
            if not found:
                shapes = f"{list(one.holders[0].held.shape)} on a rank and {list(one.target.held.shape)} on one process"
                raise NoVerdict(f"`{one.target.path}` has the shape {shapes}, which no known layout explains")
            streams = [self._streams.get(each.rank) for each in one.holders]
            ranked = [
                (
                    is_padded,
                    _doubts(one, at),
                    *(doubts[each] for each in _scopes(one, at)),
                    -grids.separated(at, streams),
                )
                for _, at, is_padded in found
            ]
            dims, coordinates, _ = found[ranked.index(min(ranked))]
            for holder, here in zip(one.holders, coordinates, strict=True):
                part = self._part(one, holder, here, dims, coordinates)
                if parts.setdefault((holder.rank, holder.held.key), part).piece.target != part.piece.target:
                    raise NoVerdict(
                        f"`{holder.path}` is tied to another parameter on the ranks, and not on one process"
                    )
        return [parts[key] for key in sorted(parts)]

    @property
    def pieces(self) -> tuple[Piece, ...]:
        return tuple(each.piece for each in self.parts)

    @cached_property
    def by_target(self) -> dict[str, list[Part]]:
        """In the order of one process's parameters."""
        found: dict[str, list[Part]] = {each.key: [] for each in self.reference}
        for part in self.parts:
            found[part.piece.target].append(part)
        return found

    def splits_of(self, target: str) -> dict[int, tuple[Axis, int]]:
        return {dim: split for part in self.by_target.get(target, ()) for dim, split in part.splits.items()}

    def is_everywhere(self, target: str) -> bool:
        return len({each.piece.rank for each in self.by_target[target] if each.held.is_used}) == len(self.ranks)

    def is_reorderable(self, target: str) -> bool:
        """Whether it is one of several layers or experts that are distributed over the ranks."""
        parts = self.by_target.get(target, [])
        return any(each.family is not None for each in parts) and not self.is_everywhere(target)

    @cached_property
    def has_stages(self) -> bool:
        return not any(map(self.is_everywhere, self.by_target))

    @property
    def is_replicated(self) -> bool:
        return all(self.is_everywhere(each) and not self.splits_of(each) for each in self.by_target)

    @cached_property
    def model_groups(self) -> list[tuple[int, ...]]:
        """The ranks that hold one model between them; none unless all parts have equally many replicas."""
        replicas: dict[Hashable, list[int]] = defaultdict(list)
        for rank in range(len(self.ranks)):
            held = (each for each in self.parts if each.piece.rank == rank and each.held.is_used)
            replicas[frozenset((each.piece.target, each.shard) for each in held)].append(rank)
        return list(zip(*replicas.values(), strict=True)) if len(set(map(len, replicas.values()))) == 1 else []

    def starts_alike(self, targets: Iterable[str]) -> bool:
        """Whether the ranks begin with the very elements of one process's that this layout says they hold."""
        parts = [part for each in targets for part in self.by_target[each]]
        return any(not each.target.is_constant for each in parts) and all(map(self._starts_alike, parts))

    def _starts_alike(self, part: Part) -> bool:
        whole = weights.initial(self.directory, part.piece.target)
        expected = np.zeros([len(events.indices_of(each)) for each in part.piece.index], whole.dtype)
        expected[part.piece.in_local] = whole[part.piece.in_target]
        return sketches.sketch(expected, events.IDENTITY_BUCKETS).tobytes() == part.held.sketch

    def _part(
        self, match: Match, holder: Member, here: tuple[int, ...], dims: list[int], coordinates: grids.Coordinates
    ) -> Part:
        target, held = match.target.held, holder.held
        module = match.target.pattern.rpartition(".")[0]
        counts = {dim: count for dim, count, _ in held.shards}
        index = [events.indices_of(each) for each in held.index]
        for axis, dim in enumerate(dims):
            sizes = _shard_sizes(match, dim, [each[axis] for each in coordinates])
            index[dim], counts[dim] = index[dim] + sum(sizes[: here[axis]]), len(sizes)
        splits = {dim: ((module, target.shape[dim]), count) for dim, count in counts.items()}
        for dim, length in enumerate(target.shape):
            order = np.arange(length)
            if dim in splits and (sections := self.choices.sections.get(splits[dim][0])):
                shards = [np.array_split(each, counts[dim]) for each in np.split(order, np.cumsum(sections)[:-1])]
                order = np.concatenate([each for shard in zip(*shards, strict=True) for each in shard])
            index[dim] = np.append(order, events.PADDING)[np.minimum(index[dim], length)]
        piece = Piece(holder.rank, held.key, target.key, tuple(map(events.runs_of, index)))
        return Part(piece, held, target, (*here, *(each[2] for each in held.shards)), splits, match.family)


def _shardings(match: Match) -> Iterable[tuple[list[int], grids.Coordinates, int]]:
    """The dimensions that are sharded by hand, each holder's shard, and whether that leaves padding."""
    whole, holders = match.target.held.shape, [each.held for each in match.holders]
    dims = [dim for dim, size in enumerate(whole) if any(each.shape[dim] < size for each in holders)]
    for counts in product(grids.divisors(len(holders))[1:], repeat=len(dims)):
        for found in grids.grids(len(holders), counts):
            totals = [sum(_shard_sizes(match, dim, [at[axis] for at in found])) for axis, dim in enumerate(dims)]
            spare = [total - whole[dim] for total, dim in zip(totals, dims, strict=True)]
            meshes = [each.mesh or None for each in holders]
            if min(spare, default=0) >= 0 and not (
                grids.confused(found, [each.shape for each in holders]) or grids.separated(found, meshes)
            ):
                yield dims, found, any(spare)


def _shard_sizes(match: Match, dim: int, shards: list[int]) -> list[int]:
    sizes = {shard: each.held.shape[dim] for shard, each in zip(shards, match.holders, strict=True)}
    return [sizes[shard] for shard in sorted(sizes)]


def _doubts(match: Match, coordinates: grids.Coordinates) -> int:
    """Copies start with equal values, and shards with different ones."""
    holders = [each.held for each in match.holders]
    slots = [(*at, hash(each.index)) for at, each in zip(coordinates, holders, strict=True)]
    values = [None if each.is_constant else each.sketch for each in holders]
    return grids.confused(slots, [each.sketch for each in holders]) + grids.separated(slots, values)


def _scopes(match: Match, coordinates: grids.Coordinates) -> tuple[Hashable, Hashable]:
    grid = tuple(zip((each.rank for each in match.holders), coordinates, strict=True))
    return (match.target.path.rpartition(".")[0], grid), grid
