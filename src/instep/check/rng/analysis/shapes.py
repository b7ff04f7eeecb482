"""Tells by its shape whether a draw has a value for each sample. Any other draw may be shared on purpose."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from math import prod

from instep.check import events
from instep.check.analysis.rank_trace import PERMUTATIONS, RankTrace, TrainIteration
from instep.report.places import Place

MASKS = frozenset({"bernoulli_", "native_dropout"})

_FEWEST_IN_A_LOOP = 4  # a line that draws fewer times for a batch may equal its size by chance
_SHORTEST_EPOCH = 4  # a line that draws once in more iterations than this draws for an epoch

_Drawn = list[tuple[TrainIteration, events.RandomDraw, bool]]


def per_sample(trace: RankTrace, traces: list[RankTrace]) -> Iterator[tuple[TrainIteration, events.RandomDraw]]:
    """Of the draws that led to its backward passes."""
    others = (iteration for other in traces if other is not trace for iteration in other.iterations)
    elsewhere = {each.inputs for iteration in others for each in iteration.forwards}
    by_line: defaultdict[object, _Drawn] = defaultdict(list)
    for_training = _lines_of_rollouts(trace)
    for iteration in trace.iterations:
        counts = {**Counter((draw.place, draw.name) for draw in iteration.draws), **iteration.tallies}
        has_shared_input = any(each.inputs in elsewhere for each in iteration.forwards)
        sizes, positions = _batch_sizes(iteration), {each.positions for each in iteration.forwards}
        for draw in (draw for draw in iteration.draws if draw.during != "weights"):
            count = counts[draw.place, draw.name]
            if draw.name in PERMUTATIONS:
                fitting = is_in_a_loop(draw, sizes, count)
            elif draw.during == "forward":
                fitting = fits(draw, sizes, count) or (len(draw.shape) > 1 and draw.shape[0] in positions)
            else:
                several = _has_several_each(draw, sizes, count, len(traces), has_shared_input)
                fitting = several or fits(draw, sizes, count)
            by_line[draw.place, draw.name, len(draw.shape)].append((iteration, draw, fitting))
        for draw in (draw for draw in iteration.rollouts if draw.place in for_training):
            by_line[draw.place, draw.name, len(draw.shape)].append((iteration, draw, draw.shape[0] in sizes))
    parts = trace.rank.of(events.Parts)
    for drawn in by_line.values():
        if _follows_the_batch(drawn, trace) and not _follows_the_model(drawn, parts):
            yield from ((iteration, draw) for iteration, draw, fitting in drawn if fitting)


def _lines_of_rollouts(trace: RankTrace) -> set[Place | None]:
    """Training needs its samples before the first step and all along. An evaluation generates only now and then."""
    steps: defaultdict[Place | None, set[int]] = defaultdict(set)
    for iteration in trace.iterations:
        for draw in iteration.rollouts:
            steps[draw.place].add(iteration.step)
    every = {iteration.step for iteration in trace.iterations}
    return {line for line, own in steps.items() if min(every) in own and 2 * len(own) >= len(every)}


def fits(draw: events.RandomDraw, sizes: set[int], count: int) -> bool:
    """`count` is how often its line drew for this batch."""
    elements = prod(draw.shape)
    if is_in_a_loop(draw, sizes, count):
        return True
    if elements <= 1:
        return False
    if draw.name in MASKS and draw.during == "forward" and len(draw.shape) > 1:
        return not sizes or any(size and elements % size == 0 for size in sizes)
    return draw.shape[0] in sizes


def is_in_a_loop(draw: events.RandomDraw, sizes: set[int], count: int) -> bool:
    """Whether its line drew once for each sample."""
    return draw.during != "forward" and count >= _FEWEST_IN_A_LOOP and count in sizes


def _has_several_each(draw: events.RandomDraw, sizes: set[int], count: int, world: int, has_shared_input: bool) -> bool:
    """It may be a global batch's draw, which the ranks slice, unless they cannot or their models get the same input."""
    length = draw.shape[0] if prod(draw.shape) > 1 else count
    is_product = not sizes.isdisjoint(draw.factors)  # and not a constant that the batch size divides
    multiples = [length // size for size in sizes if size > 1 and length % size == 0]
    return any(has_shared_input or (is_product and each % world != 0) for each in multiples)


def _batch_sizes(iteration: TrainIteration) -> set[int]:
    """A loaded batch that is larger than what the model gets is the global one, whose draws the ranks share."""
    loaded = iteration.source.loaded_sizes if iteration.source else ()
    return iteration.sizes | {size for size in loaded if size <= max(iteration.sizes, default=size)}


def _follows_the_batch(drawn: _Drawn, trace: RankTrace) -> bool:
    """Whether a line's draws have a value for each sample, and do not just happen to be of that size."""
    first, iterations = drawn[0][1], len({iteration for iteration, _, _ in drawn})
    if iterations < 2:  # it makes the data or the weights
        return False
    may_be_an_order = first.name in PERMUTATIONS or prod(first.shape) <= 1
    if may_be_an_order and _SHORTEST_EPOCH * iterations < len(trace.iterations):
        return False
    varies = len({draw.shape for _, draw, _ in drawn}) > 1
    fitting = sum(fitting for _, _, fitting in drawn)
    return first.name in MASKS or fitting == len(drawn) or (varies and 2 * fitting > len(drawn))


def _follows_the_model(drawn: _Drawn, parts: list[events.Parts]) -> bool:
    """Whether they have a value for each layer, or for each weight."""
    first, shapes = drawn[0][1], {draw.shape for _, draw, _ in drawn}
    if first.during == "forward" and len(first.shape) == 1 and len(shapes) == 1:
        return first.stream not in ("torch", "cuda") or any(first.shape[0] in each.depths for each in parts)
    if not shapes <= {shape for each in parts for shape in each.shapes} or first.name in MASKS:
        return False
    return len({shape[1:] for shape in shapes}) > 1 or first.like_parameter
