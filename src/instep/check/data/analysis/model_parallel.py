"""Do the ranks that split one model get the same batches?"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from instep.check import events
from instep.check.analysis import blame
from instep.check.analysis.rank_groups import RankGroups
from instep.check.analysis.rank_trace import PERMUTATIONS, LoaderPass, RankTrace, passes_by_epoch
from instep.check.data.analysis.sample_identity import SampleIdentity
from instep.instrument.topology import Exchange
from instep.report import Finding, phrases
from instep.report.catalogue import finding
from instep.report.places import Place

SAME_BATCHES_FIX = (
    "divide the data by the data-parallel rank, and not by the global one, as in "
    "DistributedSampler(dataset, num_replicas=dp_size, rank=dp_rank)"
)

_Blamed = list[tuple[Place | None, str]]
_DELIVERING = frozenset({"broadcast", "scatter", "recv", "recv_any", "all_gather", "all_to_all"})
_DRAW_FIX = "give this generator the same seed on these ranks: seed it by the data-parallel rank"


def mismatches(groups: RankGroups, identity: SampleIdentity) -> Iterator[Finding]:
    for first, *others in groups.same_inputs:
        for other in others:
            if _inputs_differ(first, other) and not (_receives_its_batch(first) or _receives_its_batch(other)):
                yield from _of_one_layer(first, other, identity)
    for stages in groups.pipelines:
        lasts = [each for each in stages if _has_the_loss(each) and not _receives_labels(each)]
        for first, last in product(filter(_is_first_stage, stages), lasts):
            if not (_receives_its_batch(first) or _receives_its_batch(last)):
                yield from _of_two_stages(first, last, identity)


def _of_one_layer(one: RankTrace, other: RankTrace, identity: SampleIdentity) -> Iterator[Finding]:
    is_sliced = bool(one.rank.of(events.SequenceSlice))
    blamed = _by_loaders(one, other, identity)
    if not (blamed or is_sliced) and _losses_differ(one, other):
        blamed = _by_draws(one, other)
        if not (one.of("train") and other.of("train")):
            blamed.append((one.iterations[0].place, "the model gets different inputs on each rank"))
    if blamed:
        what, effect = ("each sequence", "attend across slices") if is_sliced else ("layers", "add up activations")
        message = f"{phrases.ranks([one.number, other.number])} split {what} between them, but get different batches"
        yield _finding(message, f"they {effect} of unrelated samples", blamed, one, other)


def _of_two_stages(first: RankTrace, last: RankTrace, identity: SampleIdentity) -> Iterator[Finding]:
    """The first stage may augment its inputs as it likes, so only the choice of the samples counts."""
    if first.of("train") or last.of("train"):
        blamed = _by_loaders(first, last, identity, samples_only=True)
    else:
        blamed = _by_draws(first, last, picks_only=True)
    if blamed:
        message = (
            f"the first stage of a pipeline, on rank {first.number}, "
            f"and the last, on rank {last.number}, read different batches"
        )
        yield _finding(
            message, "the inputs of some samples are trained against the labels of others", blamed, first, last
        )


def _finding(message: str, effect: str, blamed: _Blamed, *traces: RankTrace) -> Finding:
    locations = blame.locations(*blamed)
    is_drawn = any(note.startswith("draws") for place, note in blamed if place)
    ranks, fix = [each.number for each in traces], {"fix": _DRAW_FIX} if is_drawn else {}
    return finding("batches-differ", message, ranks=ranks, locations=locations, details=[effect], **fix)


def _inputs_differ(one: RankTrace, other: RankTrace) -> bool:
    pairs = zip(one.iterations, other.iterations, strict=False)
    return any(a.forwards[0].inputs != b.forwards[0].inputs for a, b in pairs if a.forwards and b.forwards)


def _losses_differ(one: RankTrace, other: RankTrace) -> bool:
    return any(a.backward.loss != b.backward.loss for a, b in zip(one.iterations, other.iterations, strict=False))


def _has_the_loss(trace: RankTrace) -> bool:
    return any(each.backward.is_scalar for each in trace.iterations)


def _is_first_stage(trace: RankTrace) -> bool:
    """It has run its model before it receives any activations, and has no loss of its own."""
    passed = (each for each in trace.rank.of(Exchange) if each.carries == "stage" and len(each.shape) > 1)
    return next((each.op for each in passed), "") == "send" and not _has_the_loss(trace)


def _receives_its_batch(trace: RankTrace) -> bool:
    """Whether it may replace what it has loaded by what another rank sends, before its first backward pass."""
    has_loaded = False
    for event in trace.rank.events:
        if isinstance(event, events.Backward):
            break
        has_loaded |= isinstance(event, events.Delivered)
        if isinstance(event, Exchange) and event.carries == "other" and event.op in _DELIVERING:
            is_data = has_loaded or event.during == "forward" or event.op != "broadcast"
            if is_data and np.prod(event.shape) > 1 and not event.library:
                return True
    return False


def _receives_labels(stage: RankTrace) -> bool:
    """Labels that are real numbers look like activations, but for their shape."""
    received = (each for each in stage.rank.of(Exchange) if each.carries == "stage" and each.op == "recv")
    return len({each.shape[1:] for each in received if not each.library}) > 1


def _by_loaders(one: RankTrace, other: RankTrace, identity: SampleIdentity, samples_only: bool = False) -> _Blamed:
    """The lines that make the two ranks' loaders differ; none if they agree."""
    for mine, theirs in _paired_passes(one, other):
        if all(a.digest == b.digest for a, b in zip(mine.delivered, theirs.delivered, strict=False)):
            continue
        loader, length = mine.loader, min(len(mine.samples), len(theirs.samples))
        the_loader = mine.place, "the loader"
        if loader.iterable and (mine.loader.stack != theirs.loader.stack or (samples_only and _augments(mine))):
            continue  # its samples are known only by their contents
        if not np.array_equal(mine.samples[:length], theirs.samples[:length]):
            return [*_order(mine, theirs), the_loader]
        draws = [draw for draw in mine.draws if draw.during != "sampler"]
        if not samples_only and (draw := next(iter(blame.unshared(draws, theirs.draws)), None)):
            return [*_draw(draw, mine.seed_draw), the_loader]
        if mine.loader.stack == theirs.loader.stack and not identity.same(mine, theirs):
            setup = blame.unshared(one.setup_draws, other.setup_draws)
            made = (each for each in setup if each.name in PERMUTATIONS or each.shape[:1] >= (loader.size or 1,))
            if draw := next(made, None):
                return [*_draw(draw), the_loader]
    return []


def _paired_passes(one: RankTrace, other: RankTrace) -> list[tuple[LoaderPass, LoaderPass]]:
    """Stages may have a loader each, one of the inputs and one of the labels."""
    pairs = [(passes[0], passes[1]) for passes in passes_by_epoch([one, other], "train") if len(passes) == 2]
    if not pairs and all(len({each.loader.stack for each in trace.of("train")}) == 1 for trace in (one, other)):
        return [
            (a, b) for a, b in zip(one.of("train"), other.of("train"), strict=False) if a.loader.size == b.loader.size
        ]
    return pairs


def _augments(each: LoaderPass) -> bool:
    return len(each.draws) > len(each.shuffles)


def _order(mine: LoaderPass, theirs: LoaderPass) -> _Blamed:
    loader = mine.loader
    if loader.sampler_place:
        return [(loader.sampler_place, "gives each of these ranks different samples")]
    if draw := next(iter(blame.unshared(mine.shuffles, theirs.shuffles)), None):
        own = blame.own_shuffle(mine)
        return [
            (blame.place(own) or mine.place, "shuffles differently on each rank"),
            (blame.seeding(draw), "seeded here"),
        ]
    if loader.members != theirs.loader.members:
        return [(loader.split_place, "this subset differs between the ranks")]
    return [(loader.stream_place, "yields different samples on each rank")]


def _by_draws(one: RankTrace, other: RankTrace, picks_only: bool = False) -> _Blamed:
    """A line that both ranks run for each batch, outside the model, and at which they draw from other states.

    The first such line picks the samples. Later ones may only add noise to them.
    """
    mine, theirs = _batch_draws(one), _batch_draws(other)
    common = [place for place in mine if place in theirs][: 1 if picks_only else None]
    return next((_draw(mine[place]) for place in common if mine[place].state != theirs[place].state), [])


def _batch_draws(trace: RankTrace) -> dict[Place | None, events.RandomDraw]:
    """The first draw of each line that still draws once training has begun."""
    draws = [(iterations, draw) for iterations, draw in trace.free_draws if draw.during == "other"]
    in_loop = {draw.place for iterations, draw in draws if iterations}
    first: dict[Place | None, events.RandomDraw] = {}
    for _, draw in draws:
        if draw.place in in_loop:
            first.setdefault(draw.place, draw)
    return first


def _draw(draw: events.RandomDraw, inherited: events.RandomDraw | None = None) -> _Blamed:
    """A worker's stream is seeded by the `inherited` draw."""
    seeded = blame.seeding(draw) or blame.seeding(inherited)
    return [
        (seeded, "a different seed on each of these ranks"),
        (draw.place, "generates different random values on each rank"),
    ]
