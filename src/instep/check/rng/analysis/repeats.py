"""Finds the lines whose draws begin from a state that was used before, where each sample should have its own."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Literal

from instep.check import events
from instep.check.analysis.rank_trace import PERMUTATIONS, LoaderPass, RankTrace
from instep.check.rng.analysis import shapes

Across = Literal["steps", "workers", "epochs", "ranks"]
ORDER: tuple[Across, ...] = ("steps", "workers", "epochs", "ranks")  # the narrower cause explains the wider

PICKS = frozenset({"randrange", "randint", "integers", "choice", "choices", "sample", "random_", "multinomial"})
_LEAST_SHARE = 0.3  # of a line's draws; seeds drawn from a small range meet by chance


@dataclass(frozen=True, slots=True)
class UsedDraw:
    """A draw that went into training."""

    draw: events.RandomDraw
    rank: int
    worker: int | None
    batch: int
    training_run: int
    step: int
    source: LoaderPass | None
    data: int | None = None  # what it went into, where repeating both is only a fixed dataset
    is_own: bool = False  # its stream is seeded by the sample, wherever that is loaded


@dataclass
class RepeatedDraws:
    across: list[Across]
    uses: list[UsedDraw]  # those that repeat, from the first that is a second use of its state

    @property
    def draw(self) -> events.RandomDraw:
        return self.uses[0].draw


def find_repeats(traces: list[RankTrace]) -> list[RepeatedDraws]:
    """These ranks are replicas."""
    by_line: defaultdict[object, list[UsedDraw]] = defaultdict(list)
    for trace in traces:
        loading = (use for each in trace.of("train") for use in _in_loading(each, len(traces)))
        for use in (*_in_iterations(trace, traces), *loading):
            by_line[use.draw.place, use.draw.name, use.draw.stream, use.training_run].append(use)
    return [found for uses in by_line.values() if (found := _repeat(uses))]


def _in_iterations(trace: RankTrace, traces: list[RankTrace]) -> Iterator[UsedDraw]:
    for iteration, draw in shapes.per_sample(trace, traces):
        may_make_data = not (iteration.source or draw.during == "forward" or draw.is_rollout)
        data = hash(tuple(iteration.rows)) if may_make_data else None
        yield UsedDraw(
            draw, trace.number, None, iteration.batch, iteration.training_run, iteration.step, iteration.source, data
        )


def _in_loading(each: LoaderPass, world: int) -> Iterator[UsedDraw]:
    arrived = {batch.key: batch for batch in each.arrived}
    draws = [(draw, arrived[draw.key]) for draw in each.draws if draw.during != "sampler" and draw.key in arrived]
    in_batch = Counter((draw.key, draw.place, draw.name) for draw, _ in draws)
    in_pass = Counter((draw.place, draw.name) for draw, _ in draws)
    samples = sum(min(len(batch.contents), events.MOST_DRAWS) for batch in arrived.values())
    states = Counter(line for line, _ in {((draw.place, draw.name), draw.state) for draw, _ in draws})
    for draw, batch in draws:
        count, data, is_own = in_batch[draw.key, draw.place, draw.name], None, False
        if draw.during == "collate":
            in_full = max(count, batch.size) if count == events.MOST_DRAWS else count
            fits = shapes.is_in_a_loop if draw.name in PERMUTATIONS else shapes.fits
            counts = fits(draw, {batch.size}, in_full)
        elif each.loader.iterable and draw.name in PERMUTATIONS:
            # One for each sample chooses a mask or an order within it. Any other may be the stream's shared shuffle.
            counts, data = len(batch.contents) > 1 and in_pass[draw.place, draw.name] >= samples, draw.content
        elif each.loader.iterable:
            counts = _augments_a_stream(draw, each, world, count) and 2 * count >= len(batch.contents)
            data = draw.content
        elif draw.fresh:  # a stream that is seeded for its sample makes that sample, unless the dataset holds it
            is_own = states[draw.place, draw.name] > 1
            counts = each.loader.stores_arrays if is_own else each.loader.stores_rows or each.loader.stores_table
        else:
            counts = True
        if counts:
            yield UsedDraw(
                draw, each.rank, batch.worker, batch.key.batch, each.training_run, each.step, each, data, is_own
            )


def _augments_a_stream(draw: events.RandomDraw, each: LoaderPass, world: int, count: int) -> bool:
    """A stream may share its shuffle, or make a global batch and keep a slice."""
    orders = draw.name in PICKS and prod(draw.shape) <= 1
    is_global = any(draw.shape[:1] == (world * size,) for iteration in each.iterations[:1] for size in iteration.sizes)
    return not orders and not (is_global and count == 1)


def _repeat(uses: list[UsedDraw]) -> RepeatedDraws | None:
    by_state: defaultdict[int, list[UsedDraw]] = defaultdict(list)
    repeated: defaultdict[Across, dict[int, UsedDraw]] = defaultdict(dict)  # by identity
    for use in uses:
        earlier = by_state[use.draw.state]
        for other in (*earlier[:2], *earlier[-2:]):
            if across := _across(other, use):
                repeated[across] |= {id(use): use, id(other): other}
        earlier.append(use)
    found = [across for across in ORDER if len(repeated[across]) >= max(_LEAST_SHARE * len(uses), 2)]
    if "steps" in found and "epochs" in found:
        found.remove("epochs")
    return RepeatedDraws(found, list(repeated[found[0]].values())) if found else None


def _across(one: UsedDraw, other: UsedDraw) -> Across | None:
    if one.data is not None and one.data == other.data:
        return None
    if one.is_own:
        return "epochs" if one.step != other.step else None
    if one.rank != other.rank:
        return "ranks"
    if one.source is not other.source:
        # A stream that makes its samples from a seed gives them again in each epoch, perhaps in another order.
        if (
            one.source
            and one.source.loader.iterable
            and one.data is not None
            and one.draw.stream not in events.GLOBAL_STREAMS
        ):
            return None
        return "epochs" if one.source and other.source and one.source.step != other.source.step else None
    if one.worker != other.worker:
        return "workers"
    return "steps" if one.batch != other.batch else None
