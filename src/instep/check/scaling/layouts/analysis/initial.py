"""Compares how the ranks and one process initialise their weights, which the gradients at equal weights cannot show."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import combinations

from instep.check.scaling.analysis.traced_step import ScalingCause
from instep.check.scaling.layouts.analysis.forward_blame import noted
from instep.check.scaling.layouts.analysis.layout import Layout, Part
from instep.check.scaling.layouts.events import HeldParameter
from instep.report import phrases
from instep.report.places import Place

_STANDARD_ERRORS = 6  # chance alone gives so many once in 500 million
_SMALLEST_RATIO = 1.1
_FEWEST_ELEMENTS = 64  # of random values, for their fourth moment to be known
_FEWEST_TO_REPEAT = 8  # elements, for two shards not to be equal by chance


def made(held: HeldParameter) -> list[tuple[Place | None, str]]:
    return [*noted(held.filled_at, "initialised here"), (held.made_at, "made here")]


def other_scale(layout: Layout) -> ScalingCause | None:
    """Each parameter by itself, and then all that one line makes, which shows a smaller difference."""
    by_line: dict[Hashable, list[Part]] = defaultdict(list)
    for part in layout.parts:
        by_line[part.held.filled_at, part.target.shape].append(part)
    for parts in (*layout.by_target.values(), *by_line.values()):
        parts = [each for each in parts if each.held.is_used]
        ours = {(each.piece.target, each.piece.index): each.held for each in parts}.values()
        theirs = {each.piece.target: each.target for each in parts}.values()
        if parts and (ratio := _scale_ratio(list(ours), list(theirs))) is not None:
            names = phrases.names([each.paths[0] for each in theirs], 2)
            size = f"{ratio:.3g} times as large as" if 0 < ratio < math.inf else "zero on only one side, unlike those"
            message = f"the initial values of {names} are {size} on one process"
            return ScalingCause("initial-scale", message, made(parts[-1].held))
    return None


def _scale_ratio(ours: list[HeldParameter], theirs: list[HeldParameter]) -> float | None:
    """Of the root mean squares, if chance does not explain it."""
    (count, square, variance), (expected_count, expected, expected_variance) = map(_mean_square, (ours, theirs))
    if not count or not expected_count:
        return None if count == expected_count else math.inf if count else 0.0
    is_exact = all(each.is_constant for each in (*ours, *theirs))
    ratio, error = math.sqrt(square / expected), math.sqrt(variance + expected_variance) / 2
    is_clear = abs(math.log(ratio)) > max(_STANDARD_ERRORS * error, math.log(_SMALLEST_RATIO))
    return ratio if is_clear and (is_exact or min(count, expected_count) >= _FEWEST_ELEMENTS) else None


def _mean_square(held: Iterable[HeldParameter]) -> tuple[int, float, float]:
    """How many elements, their mean square, and the variance of its logarithm."""
    moments = [each.moments for each in held]
    if not (count := sum(each[0] for each in moments)):
        return 0, 0, 0
    square, fourth = (sum(each[0] * each[power] for each in moments) / count for power in (1, 2))
    return count, square, max(fourth / square**2 - 1, 0) / count


def equal_shards(layout: Layout) -> ScalingCause | None:
    """Shards or experts that start with the same values, where one process draws each anew."""
    alike: dict[Hashable, list[Part]] = defaultdict(list)
    for part in layout.parts:
        is_random = not part.held.is_constant and part.held.moments[0] >= _FEWEST_TO_REPEAT
        if is_random and part.held.is_trained and not part.held.shards:  # on GPUs, DTensor offsets each shard's draws
            alike[part.held.sketch].append(part)
    for one, other in (pair for parts in alike.values() for pair in combinations(parts, 2)):
        if one.piece.target == other.piece.target:
            is_repeated, what = one.shard != other.shard, f"their shards of `{one.name}`"
        else:
            is_repeated = one.family == other.family is not None and one.target.sketch != other.target.sketch
            is_repeated, what = is_repeated and not layout.has_stages, f"`{one.name}` and `{other.name}`"
        if is_repeated and one.piece.rank != other.piece.rank and not layout.starts_alike([one.piece.target]):
            message = f"{phrases.ranks([one.piece.rank, other.piece.rank])} start {what} with the same values"
            return ScalingCause("equal-shards", message, made(one.held))
    return None


def unequal_copies(layout: Layout, targets: Iterable[str]) -> ScalingCause | None:
    for target in targets:
        for one, other in combinations((each for each in layout.by_target[target] if each.held.is_used), 2):
            is_declared = one.held.mesh and one.held.mesh == other.held.mesh  # `drift` judges a DTensor's copies
            if one.piece.index == other.piece.index and one.held.sketch != other.held.sketch and not is_declared:
                ranks = phrases.ranks([one.piece.rank, other.piece.rank])
                message = f"the copies of `{one.name}` on {ranks} start with different values"
                return ScalingCause("unequal-copies", message, made(other.held))
    return None


def dropped_layers(layout: Layout) -> ScalingCause | None:
    """Stages that between them hold fewer layers than one process. Any other mismatch may be instep's own."""
    missing, extra = layout.matching.missing, layout.matching.extra
    matrices = [
        each for each in missing if each.held.is_used and len(each.held.shape) > 1 and not each.held.is_constant
    ]
    if not matrices or not {each.pattern for each in extra} <= {each.pattern for each in missing}:
        return None
    first = matrices[0]
    held = [each for each in extra if each.pattern == first.pattern]
    count, wanted = (
        len({(each.path, each.held.sketch) for each in held}),
        sum(each.pattern == first.pattern for each in missing),
    )
    if not held or count >= wanted or any(each.held.shape != first.held.shape for each in held):
        return None
    if len(held) >= wanted and len({each.held.sketch for each in held}) * len(layout.ranks) == len(held):
        return None  # all ranks drew the same values, so these may be different layers
    message = f"the ranks hold {count} of `{first.pattern}` between them, and one process trains {wanted}"
    return ScalingCause("untrained-parameter", message, made(first.held)[1:] or made(first.held))
