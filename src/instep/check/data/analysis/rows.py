"""The data of a script without a loader that can be followed, judged by the rows that reach its model."""

from collections import defaultdict
from itertools import chain, pairwise

from instep.check import events
from instep.check.analysis import blame
from instep.check.analysis.rank_trace import PERMUTATIONS, Story, Turn
from instep.check.data.analysis.sample_identity import shared
from instep.report import Finding
from instep.report.catalogue import finding

Epoch = tuple[events.Draw, list[Turn]]

_TURNS = 6


def same_batches(told: list[Story]) -> Finding | None:
    first, second = told[:2]
    pairs = [(a, b) for a, b in zip(first.turns, second.turns, strict=False) if a.forwards and b.forwards]
    inputs = [[[forward.inputs for forward in turn.forwards] for turn in pair] for pair in pairs]
    if not pairs or any(mine != theirs for mine, theirs in inputs) or len({r for a, _ in pairs for r in a.rows}) < 2:
        return None
    # Ranks may share the inputs and divide the targets, as on one large graph. Dropout also sets losses apart.
    if any(a.backward.loss != b.backward.loss for a, b in pairs):
        changes = len({tuple(mine) for mine, _ in inputs}) > 1
        if not changes or not blame.unshared(pairs[-1][0].draws, pairs[-1][1].draws):
            return None
    turn = pairs[-1][0]
    drawn = [*(turn.source.draws if turn.source else ()), *turn.draws]
    draw = next((each for each in drawn if each.during in ("other", "sample", "no_grad")), None)
    return _same_batches(told, turn, draw, "", "the batch is no larger than on one")


def lagging_batches(told: list[Story]) -> Finding | None:
    """The ranks draw their batches from one stream, and one runs ahead, as rank 0 does once it has evaluated."""
    first, second = told[:2]
    theirs = {turn.forwards[0].inputs: turn.step for turn in second.turns if turn.forwards}
    late = [
        each for each in first.turns if each.forwards and theirs.get(each.forwards[0].inputs, each.step) != each.step
    ]
    if len(theirs) < 0.9 * len(second.turns) or len({each.forwards[0].inputs for each in late}) < 2:
        return None
    states = {draw.state for turn in second.turns for draw in turn.draws}
    for turn in late:
        for draw in turn.draws:
            picks = draw.during == "other" and draw.name not in PERMUTATIONS and {*draw.shape[:1]} & turn.sizes
            if picks and draw.state in states:
                return _same_batches(told, turn, draw, ", some steps apart", "each batch is used once by every rank")
    return None


def _same_batches(told: list[Story], turn: Turn, draw: events.Draw | None, when: str, effect: str) -> Finding:
    return finding(
        "same-batches",
        f"every rank trains on the same batches{when}",
        ranks=[story.number for story in told],
        locations=blame.locations(
            (blame.place(draw), "draws the same on every rank"),
            (blame.seeding(draw), "the same seed on every rank"),
            (turn.place, "the model gets the same inputs on every rank"),
        ),
        details=[f"{len(told)} ranks do the work of one: {effect}"],
        fix="give each rank its own slice of the data, or draw its batches from a stream that is seeded by the rank",
    )


def epochs(story: Story) -> list[list[Epoch]]:
    """For each line that shuffles, the turns that follow each of its shuffles."""
    by_line: defaultdict[object, list[tuple[int, events.Draw]]] = defaultdict(list)
    for turns, draw in story.free_draws:
        if draw.name in PERMUTATIONS and draw.during in ("other", "no_grad"):
            by_line[draw.place].append((turns, draw))
    found = [
        [(draw, story.turns[start:stop]) for (start, draw), (stop, _) in pairwise([*marks, (len(story.turns), None)])]
        for marks in by_line.values()
    ]
    # A shuffle for every batch is sampling, or mixup.
    return [walked for each in found if (walked := [(draw, turns) for draw, turns in each if draw and len(turns) > 1])]


def _rows(epoch: Epoch) -> list[int]:
    return [row for turn in epoch[1] for forward in turn.forwards[:1] for row in forward.rows]


def overlap(told: list[Story]) -> Finding | None:
    for mine, theirs in zip(epochs(told[0]), epochs(told[1]), strict=False):
        draw, one, other = mine[0][0], _rows(mine[0]), _rows(theirs[0])
        if len(mine) < 2 or draw.state == theirs[0][0].state or len({*one}) < len(one):
            continue
        if (common := shared(one, other)) > len(one) // 10:
            detail = f"{common:,} of {len(one):,} rows of an epoch ({blame.share(common, len(one))}) are on two ranks"
        elif _takes_a_share(mine[0], told):
            detail = f"each rank walks 1/{len(told)} of its own order, so some rows are on two ranks, and some on none"
        else:
            continue
        return finding(
            "ranks-overlap",
            "the ranks' shares of the training data overlap",
            ranks=[story.number for story in told],
            locations=blame.locations(
                (draw.place, "each rank draws another order here"), (blame.seeding(draw), "seeded here")
            ),
            details=[detail],
        )
    return None


def trailing(told: list[Story]) -> Finding | None:
    """Ranks that walk the data from different places, and move on too little: one reads what another just has."""
    one, other = ([turn.forwards[0].rows for turn in story.turns[:_TURNS] if turn.forwards] for story in told[:2])
    if min(len(one), len(other)) < _TURNS or any(len({*chain(*own)}) < sum(map(len, own)) for own in (one, other)):
        return None
    common, rows = len({*chain(*one)} & {*chain(*other)}), sum(map(len, one))
    met = sum(bool({*mine} & {*chain(*other[max(at - 2, 0) : at + 3])}) for at, mine in enumerate(one))
    if met < _TURNS - 2 or 4 * common < rows or one[0] == other[0] or (epochs(told[0]) and epochs(told[1])):
        return None
    # Picks with replacement from little data meet too, but then a rank also meets its own.
    if any(draw.during == "other" for turn in told[0].turns[1:_TURNS] for draw in turn.draws) and rows < 32:
        return None
    return finding(
        "ranks-overlap",
        "each rank trains on rows that another has just had",
        ranks=[story.number for story in told],
        locations=blame.locations(
            (told[0].turns[0].place, "gets the same rows on two ranks, at most two batches apart")
        ),
        details=[f"{common:,} of the first {rows:,} rows ({blame.share(common, rows)}) are on two ranks"],
        fix="start each rank at rank * batch, and move on by world_size * batch",
    )


def _takes_a_share(epoch: Epoch, told: list[Story]) -> bool:
    """For a shortened epoch, in which the ranks are unlikely to meet: whether it would cover 1/N of data they share."""
    draw, turns = epoch
    skipped, batch = sum(turn.skipped for turn in turns[1:]), max(turns[0].sizes, default=0)
    private = blame.unshared(told[0].setup_draws, told[1].setup_draws)
    if not skipped or not draw.shape or any(each.name not in PERMUTATIONS for each in private):
        return False
    return abs((len(turns) + skipped) * batch - draw.shape[0] / len(told)) <= batch


def same_order(story: Story, world: list[int]) -> Finding | None:
    for walked in epochs(story):
        walked = [epoch for epoch in walked if epoch[1][0].trial == walked[0][1][0].trial]
        draw = walked[-1][0]
        starts = {tuple(turns[0].rows) for _, turns in walked}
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
