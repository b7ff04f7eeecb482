"""The lines that the findings of `data`, `rng` and `unrepeatable` point at."""

from collections.abc import Iterable
from itertools import combinations, takewhile

from instep.check import events
from instep.check.analysis.rank_trace import PERMUTATIONS, LoaderPass, RankTrace
from instep.report import Location, phrases
from instep.report.places import Place

SPLIT_FIX = (
    "make the same split on every rank: call instep.seed(0) first, or pass generator=torch.Generator().manual_seed(0)"
)


def locations(*noted: tuple[Place | None, str]) -> list[Location]:
    """Those that are known, each line once."""
    lines: dict[tuple[str, int], Location] = {}
    for at, note in noted:
        if at:
            lines.setdefault((at.file, at.line), Location.at(at, note))
    return list(lines.values())


def line(at: Place) -> str:
    location = Location.at(at)
    return f"{location.file}:{location.line}"


def place(made: events.RandomDraw | LoaderPass | None) -> Place | None:
    return made.place if made else None


def seeding(draw: events.RandomDraw | None) -> Place | None:
    return next(iter(draw.origin.stack), None) if draw else None


def own_shuffle(each: LoaderPass) -> events.RandomDraw | None:
    """The draw with which the user's own sampler or stream orders its samples."""
    # A library's sampler draws at the line that asks for the iterator, or for its first batch.
    readers = {at.function for at in (each.began.place, *(batch.place for batch in each.delivered[:1])) if at}
    own = [draw for draw in each.shuffles if draw.place and draw.place.function not in readers]
    return next((draw for draw in own if draw.name in PERMUTATIONS), next(iter(own), None))


def unshared(draws: Iterable[events.RandomDraw], others: Iterable[events.RandomDraw]) -> list[events.RandomDraw]:
    states = {draw.state for draw in others}
    return [draw for draw in draws if draw.state not in states]


def unshared_permutation(traces: Iterable[RankTrace], least: int) -> events.RandomDraw | None:
    """A shuffle of at least so many things, made before training, that one of these ranks does not share."""
    pairs = combinations([trace.setup_draws for trace in traces], 2)
    drawn = (draw for mine, theirs in pairs for draw in unshared(mine, theirs))
    return next((each for each in drawn if each.name in PERMUTATIONS and each.shape[:1] >= (least,)), None)


def unshared_seeding(traces: Iterable[RankTrace]) -> Place | None:
    """Where torch's global generator was last seeded before training, if the ranks were given different seeds."""
    latest = []
    for trace in traces:
        setup = takewhile(lambda each: not isinstance(each, events.Delivered), trace.rank.events)
        latest += [each for each in setup if isinstance(each, events.Seeding) and each.stream == "torch"][-1:]
    return next(iter(latest[0].stack), None) if len({each.seed for each in latest}) > 1 else None


def share(part: int, whole: int) -> str:
    return phrases.percent(part / max(whole, 1))
