"""Finds the draws that ranks which split a model make from different states. On shards that is as it should be."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from instep.check import events
from instep.check.analysis import blame
from instep.check.analysis.rank_groups import RankGroups
from instep.check.analysis.rank_trace import RankTrace
from instep.instrument.topology import Exchange
from instep.report import Finding, phrases
from instep.report.catalogue import finding

Call = tuple[str, str]  # the line and the name of a draw

_MOST_LINES = 3  # that draw, in one finding
_OWN_GENERATOR_FIX = (
    "make this random call on all of these ranks, or give it a generator of its own, as in DataLoader(..., "
    "generator=torch.Generator().manual_seed(seed))"
)


@dataclass(frozen=True)
class UnsharedDraw:
    draw: events.RandomDraw
    step: int
    traces: tuple[RankTrace, RankTrace]

    @property
    def call(self) -> Call:
        return _call(self.draw)

    @property
    def is_shaped_like_a_sum(self) -> bool:
        """What an all-reduce gives is replicated."""
        sums = (each for each in self.traces[0].rank.of(Exchange) if each.op == "all_reduce")
        return any(each.carries == "activations" and each.shape == self.draw.shape for each in sums)


def suspects(traces: list[RankTrace]) -> list[list[UnsharedDraw]]:
    """The sets of draws that are worth sharing as an experiment, the smaller first."""
    found: dict[Call, UnsharedDraw] = {}
    for group in RankGroups(traces).model_parallel:
        for pair in combinations(group, 2):
            for each in _unshared(pair):
                found.setdefault(each.call, each)
    likely = [each for each in found.values() if each.is_shaped_like_a_sum]
    return [each for each in (likely, [*found.values()] * (len(likely) < len(found))) if each]


def finding_of(unshared: list[UnsharedDraw]) -> Finding:
    first = unshared[0]
    ranks, (mover, moved_on) = sorted({trace.number for each in unshared for trace in each.traces}), _mover(first)
    drawn = [(each.draw.place, "each rank generates different values") for each in unshared[:_MOST_LINES]]
    return finding(
        "unshared-draws",
        f"{phrases.ranks(ranks)} split a model, but generate different random values for an activation that they "
        "replicate",
        ranks=ranks,
        step=first.step,
        locations=blame.locations(
            (blame.place(mover), f"rank {moved_on} alone advances the generator with this call"),
            *drawn,
            (blame.seeding(first.draw), "the generator is seeded here"),
        ),
        details=[
            "their copies of the weights diverge, and stay equal when every rank is given the same random values here"
        ],
        **({"fix": _OWN_GENERATOR_FIX} if mover else {}),
    )


def _call(draw: events.RandomDraw) -> Call:
    return draw.place.site if draw.place else "", draw.name


def _unshared(pair: tuple[RankTrace, RankTrace]) -> Iterator[UnsharedDraw]:
    mine, theirs = map(_in_training, pair)
    for call in (call for call in mine if call in theirs):
        for (step, draw), (_, other) in zip(mine[call], theirs[call], strict=False):
            if draw.shape == other.shape and draw.state != other.state:
                yield UnsharedDraw(draw, step, pair)
                break


def _in_training(trace: RankTrace) -> dict[Call, list[tuple[int, events.RandomDraw]]]:
    """With the step of each. The first iteration's draws also include those that made the weights and the data."""
    later = {_call(draw) for iteration in trace.iterations[1:] for draw in iteration.draws}
    by_call = defaultdict(list)
    for iteration in trace.iterations:
        for draw in iteration.draws:
            if draw.place and (draw.during == "forward" or _call(draw) in later):
                by_call[_call(draw)].append((iteration.step, draw))
    return by_call


def _mover(unshared: UnsharedDraw) -> tuple[events.RandomDraw | None, int | None]:
    """The first draw that only one rank made, from a state that both reached, and that rank."""
    stream = unshared.draw.stream, unshared.draw.origin
    drawn = [
        [each for each in trace.rank.of(events.RandomDraw) if (each.stream, each.origin) == stream]
        for trace in unshared.traces
    ]
    for trace, mine, theirs in zip(unshared.traces, drawn, drawn[::-1], strict=True):
        states, calls = {each.state for each in theirs}, {(_call(each), each.shape) for each in theirs}
        for draw in mine:
            if draw.place and draw.state in states and (_call(draw), draw.shape) not in calls:
                return draw, trace.number
    return None, None
