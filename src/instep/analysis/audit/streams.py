"""Finds the lines whose draws begin from a state that was used before, where each sample should have its own."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Literal

from instep.analysis.audit.story import PERMUTATIONS, Pass, Story, Turn
from instep.records import check

Across = Literal["steps", "workers", "epochs", "ranks"]
ORDER: tuple[Across, ...] = ("steps", "workers", "epochs", "ranks")  # the narrower cause explains the wider
MASKS = frozenset({"bernoulli_", "native_dropout"})

_PICKS = frozenset({"randrange", "randint", "integers", "choice", "choices", "sample", "random_", "multinomial"})
_LEAST_SHARE = 0.3  # of a line's draws; seeds drawn from a small range meet by chance
_FEWEST_IN_A_LOOP = 4


@dataclass(frozen=True, slots=True)
class Use:
    """A draw that went into training."""

    draw: check.Draw
    rank: int
    worker: int | None
    batch: int
    trial: int
    step: int
    source: Pass | None
    data: int | None = None  # what it went into, where repeating both is only a fixed dataset


@dataclass
class Repeat:
    across: list[Across]
    uses: list[Use]  # those that repeat, from the first that is a second use of its state

    @property
    def draw(self) -> check.Draw:
        return self.uses[0].draw


def repeats(told: list[Story], replicas: bool) -> list[Repeat]:
    by_line: defaultdict[object, list[Use]] = defaultdict(list)
    for story in told:
        for use in (*_in_turns(story), *(use for each in story.of("train") for use in _in_loading(each, len(told)))):
            by_line[use.draw.place, use.draw.name, use.draw.stream, use.trial].append(use)
    return [found for uses in by_line.values() if (found := _repeat(uses, replicas))]


def _in_turns(story: Story) -> Iterator[Use]:
    """Draws with a value for each sample. One value for a whole batch, or a permutation, may be shared."""
    by_line: defaultdict[object, list[tuple[Turn, check.Draw, bool]]] = defaultdict(list)
    for turn in story.turns:
        counts, sizes = Counter((draw.place, draw.name) for draw in turn.draws), _batch_sizes(turn)
        for draw in turn.draws:
            if draw.during != "weights" and draw.name not in PERMUTATIONS:
                fits = _is_per_sample(draw, sizes, counts[draw.place, draw.name])
                by_line[draw.place, draw.name, len(draw.shape)].append((turn, draw, fits))
    for drawn in filter(_follows_the_batch, by_line.values()):
        for turn, draw, fits in drawn:
            if fits:
                data = None if turn.source or draw.during == "forward" else hash(tuple(turn.rows))
                yield Use(draw, story.number, None, turn.batch, turn.trial, turn.step, turn.source, data)


def _batch_sizes(turn: Turn) -> set[int]:
    """A loaded batch that is larger than what the model gets is the global one, whose draws the ranks share."""
    loaded = {
        size for size in (turn.source.loaded_sizes if turn.source else ()) if size <= max(turn.sizes, default=size)
    }
    return turn.sizes | loaded


def _follows_the_batch(drawn: list[tuple[Turn, check.Draw, bool]]) -> bool:
    """Whether a line's draws have a value for each sample, and do not just happen to be of that size."""
    first = drawn[0][1]
    if len({turn for turn, _, _ in drawn}) < 2:  # it makes the data or the weights
        return False
    varies = len({draw.shape for _, draw, _ in drawn}) > 1
    if first.during == "forward" and len(first.shape) == 1 and not varies:  # there may be one for each layer
        return False
    fitting = sum(fits for _, _, fits in drawn)
    return first.name in MASKS or fitting == len(drawn) or (varies and 2 * fitting > len(drawn))


def _is_per_sample(draw: check.Draw, sizes: set[int], count: int) -> bool:
    elements = prod(draw.shape)
    if draw.during != "forward" and count >= _FEWEST_IN_A_LOOP and (count in sizes or count == check.MOST_DRAWS):
        return True
    if elements <= 1:
        return False
    if draw.name in MASKS and draw.during == "forward" and len(draw.shape) > 1:
        return not sizes or any(size and elements % size == 0 for size in sizes)
    return draw.shape[0] in sizes


def _in_loading(each: Pass, world: int) -> Iterator[Use]:
    arrived = {batch.key: batch for batch in each.arrived}
    draws = [(draw, arrived[draw.key]) for draw in each.draws if draw.during != "sampler" and draw.key in arrived]
    in_batch = Counter((draw.key, draw.place, draw.name) for draw, _ in draws)
    states = Counter(line for line, _ in {((draw.place, draw.name), draw.state) for draw, _ in draws})
    for draw, batch in draws:
        count, data = in_batch[draw.key, draw.place, draw.name], None
        if draw.during == "collate":
            counts = draw.name not in PERMUTATIONS and _is_per_sample(draw, {batch.size}, count)
        elif each.loader.iterable:
            counts, data = (
                _augments_a_stream(draw, each, world, count) and 2 * count >= len(batch.contents),
                draw.content,
            )
        else:  # a stream that is seeded for its sample is part of that sample, unless all get the same seed
            counts = not draw.fresh or (each.loader.stores_rows and states[draw.place, draw.name] == 1)
        if counts:
            yield Use(draw, each.rank, batch.worker, batch.key.batch, each.trial, each.step, each, data)


def _augments_a_stream(draw: check.Draw, each: Pass, world: int, count: int) -> bool:
    """A stream may share its shuffle, or make a global batch and keep a slice."""
    orders = draw.name in PERMUTATIONS or (draw.name in _PICKS and prod(draw.shape) <= 1)
    is_global = any(draw.shape[:1] == (world * size,) for turn in each.turns[:1] for size in turn.sizes)
    return not orders and not (is_global and count == 1)


def _repeat(uses: list[Use], replicas: bool) -> Repeat | None:
    by_state: defaultdict[int, list[Use]] = defaultdict(list)
    repeated: defaultdict[Across, dict[int, Use]] = defaultdict(dict)  # by identity
    for use in uses:
        earlier = by_state[use.draw.state]
        for other in (*earlier[:2], *earlier[-2:]):
            if (across := _across(other, use)) and (replicas or across != "ranks"):
                repeated[across] |= {id(use): use, id(other): other}
        earlier.append(use)
    found = [across for across in ORDER if len(repeated[across]) >= max(_LEAST_SHARE * len(uses), 2)]
    if "steps" in found and "epochs" in found:
        found.remove("epochs")
    return Repeat(found, list(repeated[found[0]].values())) if found else None


def _across(one: Use, other: Use) -> Across | None:
    if one.data is not None and one.data == other.data:
        return None
    if one.rank != other.rank:
        return "ranks"
    if one.source is not other.source:
        # A stream that makes its samples from a seed gives them again in each epoch, perhaps in another order.
        if (
            one.source
            and one.source.loader.iterable
            and one.data is not None
            and one.draw.stream not in check.GLOBAL_STREAMS
        ):
            return None
        return "epochs" if one.source and other.source and one.source.step != other.source.step else None
    if one.worker != other.worker:
        return "workers"
    return "steps" if one.batch != other.batch else None
