"""Whether a resumed run draws what the unbroken one does, fresh values, or values that were drawn before."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations

from instep.check.analysis import blame
from instep.check.events import GLOBAL_STREAMS, RandomDraw
from instep.check.resume import events
from instep.check.resume.analysis.pairs import Pair
from instep.check.resume.analysis.records import DrawSite, TrainingRecord, TrainStep
from instep.check.resume.analysis.state import LOAD_NOTE
from instep.report import Finding, phrases
from instep.report.catalogue import finding
from instep.report.places import Place

_FEWEST_STEPS = 3  # a line that draws in fewer belongs to the setup
_NOT_NOISE = "sampler", "no_grad"  # an order is judged as data, and an evaluation may well repeat its draws


def other_draw(pair: Pair) -> RandomDraw | None:
    """The first that begins from another state than in the unbroken run."""
    derived = _sites_that_make_data(pair.unbroken)
    for step in pair.steps():
        ours, theirs = step.unbroken.draws, step.resumed.draws
        if not step.number:  # it also holds the setup, and the shuffle of an epoch that the other run began earlier
            earlier = pair.unbroken.ranks[step.rank][: pair.at + 1]
            latest = {site: draws[-1:] for each in earlier for site, draws in each.draws.items()}
            theirs = {site: draws[-1:] for site, draws in theirs.items() if site in latest}
            ours = {site: latest[site] for site in theirs}
        for site in (each for each in ours if each in theirs and each not in derived):
            if [each.state for each in ours[site]] != [each.state for each in theirs[site]]:
                return theirs[site][0]
    return None


def draw_offsets(pair: Pair) -> list[dict[str, int]]:
    offsets: list[dict[str, int]] = [{} for _ in range(max(pair.resumed.ranks) + 1)]
    derived = {events.draw_site(*each) for each in _sites_that_make_data(pair.unbroken)}
    for step in pair.steps(0):
        ours, theirs = step.unbroken.draw_counts, step.resumed.draw_counts
        sites = pair.unbroken.ranks[step.rank][-1].draw_counts.keys() - derived
        offsets[step.rank] = {site: ours.get(site, 0) - theirs.get(site, 0) for site in sites}
    return offsets


def _sites_that_make_data(training: TrainingRecord) -> set[DrawSite]:
    """A generator that is seeded for each sample or batch has no state to lose: its seed is the data's position."""
    draws = (each for steps in training.ranks.values() for _, each in _draws([x for x in steps if not x.has_indices]))
    seeded = ((draw, blame.seeding(draw)) for draw in draws if draw.during != "forward")
    return {_site(draw) for draw, place in seeded if place and place.site in training.reseeding}


def replayed(pair: Pair) -> Finding | None:
    """The first step is left out, since a script may draw again what it has drawn in order to get to its place."""
    for rank, steps in pair.resumed.ranks.items():
        sites = _noise_sites(pair.unbroken.ranks[rank])
        used = _used_states(pair.unbroken.ranks[rank][: pair.at])
        for number, draw in _draws(steps):
            if number and _site(draw) in sites and draw.state in used and draw.origin.seeded:
                was_set = next((each.place for each in pair.resumed.of(events.GeneratorSet)), None)
                return finding(
                    "draws-replayed",
                    f"{pair.when}, step {pair.at + number + 1} repeats the random numbers of step "
                    f"{used[draw.state] + 1}",
                    ranks=[rank],
                    step=pair.at,
                    locations=blame.locations(
                        *seeding_places(_workers_seed(draw, steps[: number + 1]) or draw),
                        (was_set, "the generator's state is set here"),
                        (pair.load, LOAD_NOTE),
                        (draw.place, f"`{draw.name}` uses the generator here"),
                    ),
                    details=[
                        f"{_generator(draw)} goes back to an earlier state, and every resume repeats its random numbers"
                    ],
                )
    return None


def newly_shared(pair: Pair) -> Finding | None:
    for one, other in combinations(pair.resumed.ranks, 2):
        sites = _noise_sites(pair.unbroken.ranks[one]) - {*map(_site, _shared(pair.unbroken, one, other))}
        if draw := next((each for each in _shared(pair.resumed, one, other) if _site(each) in sites), None):
            was_set = next((each.place for each in pair.resumed.of(events.GeneratorSet)), None)
            return finding(
                "one-rank-on-all",
                f"{pair.when}, {phrases.ranks([one, other])} generate the same random numbers, which they did not "
                "before",
                ranks=[one, other],
                step=pair.at,
                locations=blame.locations(
                    (was_set, "each rank gets the same state here"),
                    (pair.load, LOAD_NOTE),
                    (draw.place, f"`{draw.name}` uses the generator here"),
                ),
                details=[f"{_generator(draw)} has one rank's state on all of them"],
            )
    return None


def repeated_order(pair: Pair, rank: int, number: int) -> RandomDraw | None:
    """A draw that chose the data of this step from a state that an earlier step had used."""
    unbroken, steps = pair.unbroken.ranks[rank], pair.resumed.ranks[rank]
    used = _used_states(unbroken[: pair.at + number])
    latest = {site: draws[-1].state for each in unbroken[: pair.at + number + 1] for site, draws in each.draws.items()}
    choosing = ("sampler",) if steps[number].has_indices else ("sampler", "other", "sample")
    for site, draws in steps[number].draws.items():
        draw = next((each for each in reversed(draws) if each.during in choosing), None)
        if draw and draw.state in used and draw.state != latest.get(site, draw.state):
            return draw
    return None


def seeded_again(pair: Pair, rank: int, number: int) -> RandomDraw | None:
    """A draw for the data of this step or the next, from a generator that was seeded as in the first launch."""
    used = _used_states(pair.unbroken.ranks[rank][: pair.at])
    sites = _noise_sites(pair.unbroken.ranks[rank])
    draws = (draw for _, draw in _draws(pair.resumed.ranks[rank][number : number + 2]) if _site(draw) in sites)
    for_data = (each for each in draws if each.during != "forward" and each.state in used)
    return next((each for each in for_data if each.origin.seeded and blame.seeding(each)), None)


def seeding_places(draw: RandomDraw) -> list[tuple[Place | None, str]]:
    """With the call that leads there from another file, as that of a `set_seed` does."""
    seeding = blame.seeding(draw)
    caller = next((each for each in draw.origin.stack if seeding and each.file != seeding.file), None)
    return [(seeding, "every launch gets the same seed here"), (caller, "it is called here")]


def fresh(draw: RandomDraw, is_otherwise_exact: bool) -> Finding:
    shown = "with the uninterrupted run's random numbers, it is bitwise identical"
    unseen = "so only the state at its first step, its data and its learning rates could be compared"
    return finding(
        "fresh-draws",
        f"a resumed run gets different random numbers than an uninterrupted one, from {_generator(draw)}",
        severity="note",
        locations=blame.locations((draw.place, f"`{draw.name}` uses the generator here")),
        details=[f"none was seen to repeat earlier ones; {shown}" if is_otherwise_exact else unseen],
    )


def _generator(draw: RandomDraw) -> str:
    return GLOBAL_STREAMS.get(draw.stream, f"a {draw.stream}")


def _workers_seed(draw: RandomDraw, steps: list[TrainStep]) -> RandomDraw | None:
    """The rank's draw by which a loader seeded the worker that made this one. Persistent workers keep their first."""
    if draw.origin.stack or not draw.key or draw.stream not in GLOBAL_STREAMS:
        return None
    passes = (step.source for step in reversed(steps) if step.source and step.source.loader.number == draw.key.loader)
    return next((each.seed_draw for each in passes if each.seed_draw), None)


def _site(draw: RandomDraw) -> DrawSite:
    return draw.place, draw.stream, draw.name


def _draws(steps: list[TrainStep]) -> Iterator[tuple[int, RandomDraw]]:
    return ((number, draw) for number, step in enumerate(steps) for draws in step.draws.values() for draw in draws)


def _used_states(steps: list[TrainStep]) -> dict[int, int]:
    return {draw.state: number for number, draw in _draws(steps)}


def _noise_sites(steps: list[TrainStep]) -> set[DrawSite]:
    """Those that draw for training, and that do not repeat their draws even in an unbroken run."""
    rollouts = Counter(site for step in steps for site, draws in step.draws.items() if draws and draws[0].is_rollout)
    regular = {site for site, count in rollouts.items() if 2 * count >= len(steps)}  # more often than an evaluation
    noise = (each for each in _draws(steps) if each[1].during not in _NOT_NOISE or _site(each[1]) in regular)
    drawn = {(_site(draw), draw.state, number) for number, draw in noise}
    repeating = {site for (site, _), count in Counter(each[:2] for each in drawn).items() if count > 1}
    counts = Counter(site for site, _ in {(site, number) for site, _, number in drawn})
    return {site for site, count in counts.items() if count >= _FEWEST_STEPS} - repeating


def _shared(training: TrainingRecord, one: int, other: int) -> Iterator[RandomDraw]:
    states = _used_states(training.ranks[other][1:])
    return (draw for _, draw in _draws(training.ranks[one][1:]) if draw.state in states)
