"""The data of a script without a loader that can be followed, judged by the rows that reach its model."""

from collections import defaultdict
from itertools import chain, pairwise

from instep.check import events
from instep.check.analysis import blame
from instep.check.analysis.rank_trace import PERMUTATIONS, RankTrace, TrainIteration
from instep.check.data.analysis.sample_identity import shared
from instep.report import Finding
from instep.report.catalogue import finding

Epoch = tuple[events.Draw, list[TrainIteration]]

_ITERATIONS = 6


def same_batches(traces: list[RankTrace]) -> Finding | None:
    first, second = traces[:2]
    pairs = [(a, b) for a, b in zip(first.iterations, second.iterations, strict=False) if a.forwards and b.forwards]
    inputs = [[[forward.inputs for forward in iteration.forwards] for iteration in pair] for pair in pairs]
    if not pairs or any(mine != theirs for mine, theirs in inputs) or len({r for a, _ in pairs for r in a.rows}) < 2:
        return None
    # Ranks may share the inputs and divide the targets, as on one large graph. Dropout also sets losses apart.
    if any(a.backward.loss != b.backward.loss for a, b in pairs):
        changes = len({tuple(mine) for mine, _ in inputs}) > 1
        if not changes or not blame.unshared(pairs[-1][0].draws, pairs[-1][1].draws):
            return None
    iteration = pairs[-1][0]
    drawn = [*(iteration.source.draws if iteration.source else ()), *iteration.draws]
    draw = next((each for each in drawn if each.during in ("other", "sample", "no_grad")), None)
    return _same_batches(traces, iteration, draw, "", "the batch is no larger than on one")


def lagging_batches(traces: list[RankTrace]) -> Finding | None:
    """The ranks draw their batches from one stream, and one runs ahead, as rank 0 does once it has evaluated."""
    first, second = traces[:2]
    theirs = {iteration.forwards[0].inputs: iteration.step for iteration in second.iterations if iteration.forwards}
    late = [
        each
        for each in first.iterations
        if each.forwards and theirs.get(each.forwards[0].inputs, each.step) != each.step
    ]
    if len(theirs) < 0.9 * len(second.iterations) or len({each.forwards[0].inputs for each in late}) < 2:
        return None
    states = {draw.state for iteration in second.iterations for draw in iteration.draws}
    for iteration in late:
        for draw in iteration.draws:
            picks = draw.during == "other" and draw.name not in PERMUTATIONS and {*draw.shape[:1]} & iteration.sizes
            if picks and draw.state in states:
                return _same_batches(
                    traces, iteration, draw, ", some steps apart", "each batch is used once by every rank"
                )
    return None


def _same_batches(
    traces: list[RankTrace], iteration: TrainIteration, draw: events.Draw | None, when: str, effect: str
) -> Finding:
    return finding(
        "same-batches",
        f"every rank trains on the same batches{when}",
        ranks=[trace.number for trace in traces],
        locations=blame.locations(
            (blame.place(draw), "draws the same on every rank"),
            (blame.seeding(draw), "the same seed on every rank"),
            (iteration.place, "the model gets the same inputs on every rank"),
        ),
        details=[f"{len(traces)} ranks do the work of one: {effect}"],
        fix="give each rank its own slice of the data, or draw its batches from a stream that is seeded by the rank",
    )


def epochs(trace: RankTrace) -> list[list[Epoch]]:
    """For each line that shuffles, the iterations that follow each of its shuffles."""
    by_line: defaultdict[object, list[tuple[int, events.Draw]]] = defaultdict(list)
    for iterations, draw in trace.free_draws:
        if draw.name in PERMUTATIONS and draw.during in ("other", "no_grad"):
            by_line[draw.place].append((iterations, draw))
    found = [
        [
            (draw, trace.iterations[start:stop])
            for (start, draw), (stop, _) in pairwise([*marks, (len(trace.iterations), None)])
        ]
        for marks in by_line.values()
    ]
    # A shuffle for every batch is sampling, or mixup.
    return [
        walked
        for each in found
        if (walked := [(draw, iterations) for draw, iterations in each if draw and len(iterations) > 1])
    ]


def _rows(epoch: Epoch) -> list[int]:
    return [row for iteration in epoch[1] for forward in iteration.forwards[:1] for row in forward.rows]


def overlap(traces: list[RankTrace]) -> Finding | None:
    for mine, theirs in zip(epochs(traces[0]), epochs(traces[1]), strict=False):
        draw, one, other = mine[0][0], _rows(mine[0]), _rows(theirs[0])
        if len(mine) < 2 or draw.state == theirs[0][0].state or len({*one}) < len(one):
            continue
        if (common := shared(one, other)) > len(one) // 10:
            detail = f"{common:,} of {len(one):,} rows of an epoch ({blame.share(common, len(one))}) are on two ranks"
        elif _takes_a_share(mine[0], traces):
            detail = (
                f"each rank walks 1/{len(traces)} of its own order, so some rows are on two ranks, and some on none"
            )
        else:
            continue
        return finding(
            "ranks-overlap",
            "the ranks' shares of the training data overlap",
            ranks=[trace.number for trace in traces],
            locations=blame.locations(
                (draw.place, "each rank draws another order here"), (blame.seeding(draw), "seeded here")
            ),
            details=[detail],
        )
    return None


def trailing(traces: list[RankTrace]) -> Finding | None:
    """Ranks that walk the data from different places, and move on too little: one reads what another just has."""
    one, other = (
        [iteration.forwards[0].rows for iteration in trace.iterations[:_ITERATIONS] if iteration.forwards]
        for trace in traces[:2]
    )
    if min(len(one), len(other)) < _ITERATIONS or any(len({*chain(*own)}) < sum(map(len, own)) for own in (one, other)):
        return None
    common, rows = len({*chain(*one)} & {*chain(*other)}), sum(map(len, one))
    met = sum(bool({*mine} & {*chain(*other[max(at - 2, 0) : at + 3])}) for at, mine in enumerate(one))
    if met < _ITERATIONS - 2 or 4 * common < rows or one[0] == other[0] or (epochs(traces[0]) and epochs(traces[1])):
        return None
    # Picks with replacement from little data meet too, but then a rank also meets its own.
    if (
        any(draw.during == "other" for iteration in traces[0].iterations[1:_ITERATIONS] for draw in iteration.draws)
        and rows < 32
    ):
        return None
    return finding(
        "ranks-overlap",
        "each rank trains on rows that another has just had",
        ranks=[trace.number for trace in traces],
        locations=blame.locations(
            (traces[0].iterations[0].place, "gets the same rows on two ranks, at most two batches apart")
        ),
        details=[f"{common:,} of the first {rows:,} rows ({blame.share(common, rows)}) are on two ranks"],
        fix="start each rank at rank * batch, and move on by world_size * batch",
    )


def _takes_a_share(epoch: Epoch, traces: list[RankTrace]) -> bool:
    """For a shortened epoch, in which the ranks are unlikely to meet: whether it would cover 1/N of data they share."""
    draw, iterations = epoch
    skipped, batch = sum(iteration.skipped for iteration in iterations[1:]), max(iterations[0].sizes, default=0)
    private = blame.unshared(traces[0].setup_draws, traces[1].setup_draws)
    if not skipped or not draw.shape or any(each.name not in PERMUTATIONS for each in private):
        return False
    return abs((len(iterations) + skipped) * batch - draw.shape[0] / len(traces)) <= batch


def same_order(trace: RankTrace, world: list[int]) -> Finding | None:
    for walked in epochs(trace):
        walked = [epoch for epoch in walked if epoch[1][0].training_run == walked[0][1][0].training_run]
        draw = walked[-1][0]
        starts = {tuple(iterations[0].rows) for _, iterations in walked}
        if len(walked) > 1 and len({each.state for each, _ in walked}) == 1 and len(starts) == 1 and () not in starts:
            return finding(
                "same-order",
                "every epoch has the same batches in the same order",
                ranks=world,
                step=walked[1][1][0].step,
                locations=blame.locations(
                    (blame.seeding(draw), "the same seed in every epoch"), (draw.place, "draws the order")
                ),
                fix="make the shuffle's seed depend on the epoch, or seed its generator once, before the first",
            )
    return None
