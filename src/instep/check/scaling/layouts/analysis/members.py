"""Which parameter of one process each rank's parameter is a part of, where ranks hold only some layers or experts.

Parameters are grouped into families, such as `blocks.*.norm.weight`. Names only suggest a match: the forward pass
proves it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from instep.check.scaling.layouts.analysis import grids
from instep.check.scaling.layouts.events import HeldParameter

_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True, eq=False)
class Member:
    """A parameter under one of its paths."""

    rank: int
    held: HeldParameter
    path: str

    @cached_property
    def pattern(self) -> str:
        return _NUMBER.sub("*", self.path)

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        outermost = self.held.root if self.held.stage is None else self.held.stage
        return outermost, *map(int, _NUMBER.findall(self.path))

    @property
    def kind(self) -> tuple[str, str, int]:
        return self.held.owner, self.path.rpartition(".")[2], len(self.held.shape)


@dataclass
class Match:
    target: Member  # of one process
    holders: list[Member]  # in the order of their ranks
    family: int | None  # set where the order of the family's members is a guess


@dataclass
class Matching:
    matches: list[Match]
    missing: list[Member]  # of one process
    extra: list[Member]


# From the strictest: one process may use other classes for its layers, or other paths for them.
_FAMILIES: tuple[Callable[[Member], Hashable], ...] = (
    lambda each: (each.pattern, each.kind, each.held.made_at),
    lambda each: (each.pattern, each.kind),
    lambda each: (each.pattern, len(each.held.shape)),
    lambda each: (each.kind, each.held.made_at, each.pattern.split(".")[-2:][0]),
    lambda each: (each.kind, each.held.made_at),
    lambda each: each.kind,
)


def match(ranks: Sequence[Sequence[HeldParameter]], reference: Sequence[HeldParameter], variant: int = 0) -> Matching:
    """`variant` chooses among the orders in which ranks may hold the members of a family."""
    missing = [Member(0, each, path) for each in reference for path in each.paths]
    extra = [Member(rank, each, path) for rank, held in enumerate(ranks) for each in held for path in each.paths]
    structures = [frozenset(path for each in held for path in each.paths) for held in ranks]
    matches: list[Match] = []
    for family_of in _FAMILIES:
        families: dict[Hashable, tuple[list[Member], list[Member]]] = defaultdict(lambda: ([], []))
        for side, members in enumerate((missing, extra)):
            for each in members:
                families[family_of(each)][side].append(each)
        missing, extra = [], []
        for targets, held in families.values():
            named = _by_name(targets, held) if targets and held else None
            groups = named or (targets and held and _by_position(targets, held, structures, variant))
            if groups:
                family = None if len(targets) == 1 else len(matches)
                matches += [Match(*pair, family) for pair in zip(targets, groups, strict=True)]
            else:
                missing += targets
                extra += held
    # A tied parameter needs a match under only one of its paths.
    found = {id(each.held) for one in matches for each in (one.target, *one.holders)}
    return Matching(matches, *([each for each in side if id(each.held) not in found] for side in (missing, extra)))


def _by_name(targets: list[Member], held: list[Member]) -> list[list[Member]] | None:
    """For ranks that build the whole model and keep a part. Stages that number their layers from zero fail this."""
    names: tuple[Callable[[Member], Hashable], ...] = (
        lambda each: each.path,
        lambda each: (each.held.made_at, each.held.ordinal, each.path.rpartition(".")[2]),
    )
    for name_of in names:
        groups: dict[Hashable, list[Member]] = {name_of(each): [] for each in targets}
        is_unique = len(groups) == len(targets) and len({(each.rank, name_of(each)) for each in held}) == len(held)
        if is_unique and groups.keys() == set(map(name_of, held)):
            for each in held:
                groups[name_of(each)].append(each)
            return list(groups.values())
    return None


def _by_position(
    targets: list[Member], held: list[Member], structures: list[frozenset[str]], variant: int
) -> list[list[Member]] | None:
    ranks = sorted({each.rank for each in held})
    own = [[each for each in held if each.rank == rank] for rank in ranks]
    values = [tuple(each.held.sketch for each in members if not each.held.is_constant) or None for members in own]
    meshes = [members[0].held.mesh or None for members in own]
    has_stages = held[0].held.stage is not None
    roots = [sorted({each.numbers[0] for each in members}) for members in own]

    def arranged(coordinates: grids.Coordinates, level: int, turns: bool) -> list[list[Member]]:
        groups: dict[tuple[int, ...], list[Member]] = defaultdict(list)
        for (at,), members, own_roots in zip(coordinates, own, roots, strict=True):
            for each in members:
                root = each.numbers[0] if has_stages else own_roots.index(each.numbers[0])
                numbers = root, *each.numbers[1:]
                groups[*numbers[:level], -at if turns and root % 2 else at, *numbers[level:]].append(each)
        return [groups[key] for key in sorted(groups)]

    def doubts(coordinates: grids.Coordinates) -> tuple[int, int]:
        apart = grids.confused(coordinates, [structures[rank] for rank in ranks]) + grids.separated(coordinates, meshes)
        return apart, grids.separated(coordinates, values)

    # Stages are usually the outermost dimension of a mesh.
    candidates = [each for size in grids.divisors(len(ranks)) for each in [*grids.grids(len(ranks), [size])][::-1]]
    if not (fitting := [each for each in candidates if len(arranged(each, 0, False)) == len(targets)]):
        return None
    usual, depth = _split_level(targets, own[0]), len(held[0].numbers)
    orders = [(usual, False), *((level, False) for level in range(depth + 1) if level != usual), (1, True)]
    return arranged(min(fitting, key=doubts), *orders[variant % len(orders)])


def _split_level(targets: list[Member], own: list[Member]) -> int:
    """The innermost number in the paths of which a rank has fewer than one process: the layer's, or the expert's."""
    depth = min(len(each.numbers) for each in (*targets, *own))
    for level in range(-1, -depth, -1):
        if len({each.numbers[level] for each in own}) < len({each.numbers[level] for each in targets}):
            return len(own[0].numbers) + level
    return int(len({each.numbers[0] for each in targets}) == 1 and len(targets[0].numbers) > 1)
