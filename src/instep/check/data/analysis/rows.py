"""The data of a script without a loader that can be followed, judged by the rows that reach its model."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, pairwise, permutations, takewhile
from typing import NamedTuple

from instep.check import events
from instep.check.analysis import blame
from instep.check.analysis.rank_trace import PERMUTATIONS, RankTrace, TrainIteration
from instep.check.data.analysis.sample_identity import NEARLY_ALL, shared
from instep.report import Finding, phrases
from instep.report.catalogue import finding

_SMALLEST_OVERLAP = 0.1  # of an epoch's rows; padding stays under it
# Rows picked at random meet another rank's as often as the rank's own. So many meet the other's first once in 2**16.
_FEWEST_ROWS_IF_DRAWN = 16
_FEWEST_BATCHES = 2  # that two ranks have in common; one may be a constant, such as a batch for warming up


class _Epoch(NamedTuple):
    shuffle: events.RandomDraw
    iterations: list[TrainIteration]

    @property
    def rows(self) -> list[int]:
        return [row for iteration in self.iterations for row in iteration.first_rows]


def across_ranks(group: list[RankTrace]) -> Finding | None:
    """`group` is a data-parallel group. Each rule is tried on every pair of its ranks, the most specific rule first."""
    if pairs := [pair for pair in combinations(group, 2) if _have_same_inputs(*pair)]:
        iteration = [each for each in pairs[0][0].iterations if each.forwards][-1]
        drawn = [*(iteration.source.draws if iteration.source else ()), *iteration.draws]
        drawn += [epochs[-1].shuffle for epochs in _epochs(pairs[0][0]) if iteration in epochs[-1].iterations]
        draw = next((each for each in drawn if each.during in ("other", "sample", "no_grad")), None)
        ranks = [pairs[0][0].number, *(other.number for one, other in pairs if one is pairs[0][0])]
        return _same_batches(ranks, iteration, draw, "", "the effective batch size is that of one rank")
    rules = (_same_batches_later, _shuffled_differently, _repeated_before_the_end)
    return next(filter(None, (rule(*pair, group) for rule in rules for pair in permutations(group, 2))), None)


def _have_same_inputs(one: RankTrace, other: RankTrace) -> bool:
    pairs = [(a, b) for a, b in zip(one.iterations, other.iterations, strict=False) if a.forwards and b.forwards]
    inputs = [[[forward.inputs for forward in iteration.forwards] for iteration in pair] for pair in pairs]
    if any(mine != theirs for mine, theirs in inputs) or len({row for a, _ in pairs for row in a.rows}) < 2:
        return False
    if all(a.backward.loss == b.backward.loss for a, b in pairs):
        return True
    # Ranks may share the inputs and divide the targets, as on one large graph. Dropout also sets losses apart.
    changes = len({tuple(mine) for mine, _ in inputs}) > 1
    return changes and bool(blame.unshared(pairs[-1][0].draws, pairs[-1][1].draws))


def _same_batches_later(one: RankTrace, other: RankTrace, group: list[RankTrace]) -> Finding | None:
    """The ranks draw their batches from equal generators, and one runs ahead, as rank 0 does once it has evaluated."""
    steps = {iteration.forwards[0].inputs: iteration.step for iteration in other.iterations if iteration.forwards}
    fed = (each for each in one.iterations if each.forwards)
    late = [each for each in fed if steps.get(each.forwards[0].inputs, each.step) != each.step]
    repeats_its_own = len(steps) < NEARLY_ALL * len(other.iterations)
    if repeats_its_own or len({each.forwards[0].inputs for each in late}) < _FEWEST_BATCHES:
        return None
    states = {draw.state for iteration in other.iterations for draw in iteration.draws}
    for iteration in late:
        for draw in iteration.draws:
            picks = draw.during == "other" and draw.name not in PERMUTATIONS and {*draw.shape[:1]} & iteration.sizes
            if picks and draw.state in states:
                ranks = sorted([one.number, other.number])
                return _same_batches(
                    ranks, iteration, draw, ", at different steps", "every batch is trained on by all of them"
                )
    return None


def _same_batches(
    ranks: list[int], iteration: TrainIteration, draw: events.RandomDraw | None, when: str, effect: str
) -> Finding:
    return finding(
        "same-batches",
        f"{phrases.ranks(ranks)} train on the same batches{when}",
        ranks=ranks,
        locations=blame.locations(
            (blame.place(draw), "generates the same random values on each of these ranks"),
            (blame.seeding(draw), "the same seed on each rank"),
            (iteration.place, "the model gets the same inputs on each rank"),
        ),
        details=[f"{len(ranks)} ranks do the work of one: {effect}"],
        fix="give each rank its own slice of the data, or draw its batches from a generator that is seeded by the rank",
    )


def _epochs(trace: RankTrace) -> list[list[_Epoch]]:
    """For each line that shuffles, the iterations that follow each of its shuffles."""
    by_line: defaultdict[object, list[tuple[int, events.RandomDraw]]] = defaultdict(list)
    for start, draw in trace.free_draws:
        if draw.name in PERMUTATIONS and draw.during in ("other", "no_grad"):
            by_line[draw.place].append((start, draw))
    found = []
    for shuffles in by_line.values():
        spans = pairwise([*(start for start, _ in shuffles), len(trace.iterations)])
        epochs = (_Epoch(draw, trace.iterations[slice(*span)]) for (_, draw), span in zip(shuffles, spans, strict=True))
        found.append([each for each in epochs if len(each.iterations) > 1])  # one for each batch is sampling, or mixup
    return list(filter(None, found))


def _shuffled_differently(one: RankTrace, other: RankTrace, group: list[RankTrace]) -> Finding | None:
    """Each rank takes its share of another permutation."""
    for mine, theirs in zip(_epochs(one), _epochs(other), strict=False):
        draw, rows = mine[0].shuffle, mine[0].rows
        if len(mine) < 2 or draw.state == theirs[0].shuffle.state or len({*rows}) < len(rows):
            continue
        if (common := shared(rows, theirs[0].rows)) > _SMALLEST_OVERLAP * len(rows):
            detail = f"{common:,} of {len(rows):,} rows of an epoch ({blame.share(common, len(rows))}) are on two ranks"
        elif _takes_a_share(mine[0], len(group)) and _hold_the_same_data(one, other):
            detail = f"each rank reads 1/{len(group)} of its own order, so some rows are on two ranks, and some on none"
        else:
            continue
        return finding(
            "ranks-overlap",
            "the ranks' shards of the training data overlap",
            ranks=[trace.number for trace in group],
            locations=blame.locations(
                (draw.place, "each rank shuffles differently here"), (blame.seeding(draw), "seeded here")
            ),
            details=[detail],
        )
    return None


def _takes_a_share(epoch: _Epoch, world: int) -> bool:
    """For a shortened epoch, in which the ranks are unlikely to meet: whether it would cover 1/N of the permutation."""
    shuffle, iterations = epoch
    skipped, batch = sum(iteration.skipped for iteration in iterations[1:]), max(iterations[0].sizes, default=0)
    if not skipped or not shuffle.shape:
        return False
    return abs((len(iterations) + skipped) * batch - shuffle.shape[0] / world) <= batch


def _hold_the_same_data(one: RankTrace, other: RankTrace) -> bool:
    """A rank that draws other values before training may be making data of its own."""
    return all(each.name in PERMUTATIONS for each in blame.unshared(one.setup_draws, other.setup_draws))


def _repeated_before_the_end(one: RankTrace, other: RankTrace, group: list[RankTrace]) -> Finding | None:
    """Two ranks get the same rows while there are still rows that no rank has had, so that is no second epoch."""
    if _epochs(one) and _epochs(other):  # each shuffle marks an epoch, and those have been compared
        return None
    batches = list(zip(_first_pass(one), _first_pass(other), strict=False))
    if not batches or batches[0][0] == batches[0][1]:  # ranks may share their inputs and divide the targets
        return None
    seen: set[int] = set()
    repeating: list[int] = []  # the iterations in which one of the two got a row that the other has
    for index, (mine, theirs) in enumerate(batches):
        repeating += [index] * (len(seen | {*mine, *theirs}) < len(seen) + len(mine) + len(theirs))
        seen.update(mine, theirs)
    rows, others = ([row for pair in batches for row in pair[side]] for side in (0, 1))
    common = shared(rows, others)
    draws = any(draw.during == "other" for iteration in one.iterations[1 : len(batches)] for draw in iteration.draws)
    if len(repeating) < _FEWEST_BATCHES or common < max(_SMALLEST_OVERLAP * len(rows), _FEWEST_ROWS_IF_DRAWN * draws):
        return None
    before, after = (_rows_until(group, stop) for stop in (repeating[0] + 1, len(batches)))
    if len(after) - len(before) < len(group) * len(batches[0][0]):  # `drop_last` keeps fewer for the next epoch
        return None
    return finding(
        "ranks-overlap",
        "ranks train on rows that another rank has already used in this epoch",
        ranks=sorted([one.number, other.number]),
        locations=blame.locations((one.iterations[0].place, "gets the same rows on two ranks")),
        details=[f"{common:,} of the first {len(rows):,} rows ({blame.share(common, len(rows))}) are on two ranks"],
        fix="give each rank its own part of the data, such as from rank * batch, in steps of world_size * batch",
    )


def _first_pass(trace: RankTrace) -> Iterator[list[int]]:
    """The rows of each iteration, until one is skipped, a loader restarts, or the rank meets a row again."""
    seen: set[int] = set()
    for iteration in takewhile(lambda each: not each.skipped, trace.iterations):
        rows = iteration.first_rows
        if not rows or len({*rows} - seen) < len(rows) or iteration.source is not trace.iterations[0].source:
            return
        seen.update(rows)
        yield rows


def _rows_until(group: list[RankTrace], stop: int) -> set[int]:
    return {row for trace in group for iteration in trace.iterations[:stop] for row in iteration.first_rows}


def same_order(trace: RankTrace) -> Finding | None:
    for epochs in _epochs(trace):
        epochs = [each for each in epochs if each.iterations[0].training_run == epochs[0].iterations[0].training_run]
        draw, states = epochs[-1].shuffle, {each.shuffle.state for each in epochs}
        starts = {tuple(each.iterations[0].rows) for each in epochs}
        if len(epochs) > 1 and len(states) == 1 and len(starts) == 1 and () not in starts:
            return finding(
                "same-order",
                "every epoch has the same batches in the same order",
                ranks=[trace.number],
                step=epochs[1].iterations[0].step,
                locations=blame.locations(
                    (blame.seeding(draw), "the same seed in every epoch"), (draw.place, "shuffles the data")
                ),
                fix="make the shuffle's seed depend on the epoch, or seed its generator once, before the first",
            )
    return None
