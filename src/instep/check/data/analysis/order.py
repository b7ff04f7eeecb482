"""Does a loader that shuffles give each epoch a new order?"""

from collections import defaultdict
from itertools import pairwise

from instep.check.analysis import blame
from instep.check.analysis.rank_trace import LoaderPass, RankTrace
from instep.check.data.analysis.sample_identity import SampleIdentity, same_start
from instep.report import Finding
from instep.report.catalogue import finding

_FEWEST_SAMPLES = 6  # fewer come in the same order by chance


def epochs(trace: RankTrace) -> list[list[LoaderPass]]:
    """The training passes of each loader, also of one that is made anew for each epoch."""
    groups: defaultdict[object, list[LoaderPass]] = defaultdict(list)
    for each in trace.of("train"):
        groups[each.loader.stack, each.loader.size, each.training_run].append(each)
    return list(groups.values())


def same_order(passes: list[LoaderPass], trace: RankTrace, identity: SampleIdentity) -> Finding | None:
    first = passes[0]
    # A pass that the script left early may be a peek at the first batch.
    if len(passes) < (2 if first.ended else 3) or len(first.samples) < _FEWEST_SAMPLES:
        return None
    if not (first.loader.iterable or identity.is_indexed(first)) or not trace.means_to_shuffle(first):
        return None
    # A stream that is reseeded at the end of each epoch leaves only the first epoch with an order of its own.
    stuck = passes[1:] if len(passes) > 2 and not _repeats(first, passes[1], identity) and passes[1].ended else passes
    if not all(_repeats(one, other, identity) for one, other in pairwise(stuck)):
        return None
    loader, draw = first.loader, blame.own_shuffle(first)
    noted, fix = [(loader.sampler_place, "shuffles by its epoch, which never changes")], {}
    if (told := stuck[-1].began.set_epoch) and told == stuck[-2].began.set_epoch:
        noted.insert(0, (told[1], f"this sets the epoch to {told[0]} every time"))
        fix = {"fix": "give set_epoch the number of the current epoch"}
    elif draw or not loader.sampler_place:
        seeded = blame.seeding(draw or next(iter(stuck[-1].shuffles), None))
        noted = [(seeded, "the same seed in every epoch"), (blame.place(draw), "shuffles the data")]
        fix = {"fix": "make the shuffle's seed depend on the epoch, and set that before each pass over the loader"}
        if loader.iterable and any(each.worker is not None for each in first.arrived):
            fix["fix"] += "; a counter that `__iter__` advances is lost with the worker's copy of the dataset"
    return finding(
        "same-order",
        "every epoch has the same batches in the same order" + (", from the second on" if stuck is not passes else ""),
        ranks=[first.rank],
        step=stuck[1].step,
        locations=blame.locations(
            *noted, (stuck[1].began.place, "each epoch begins here"), (first.place, "the loader")
        ),
        details=["the data is shuffled once only, so the same samples are always batched together"],
        **fix,
    )


def cached(passes: list[LoaderPass]) -> Finding | None:
    """`itertools.cycle` keeps the first epoch's batches, and never asks the loader again."""
    first, place = passes[0], passes[0].began.place
    if len(passes) > 1 or not first.is_cached:
        return None
    iterations = len({iteration.step for iteration in first.iterations}) + sum(
        iteration.skipped for iteration in first.iterations
    )
    if not (first.shuffles and first.batches and first.batches > 1 and iterations >= 2 * first.batches):
        return None
    return finding(
        "same-order",
        "every epoch has the same batches in the same order",
        ranks=[first.rank],
        locations=blame.locations((place, "replays the first epoch from memory"), (first.place, "the loader")),
        details=["the data is shuffled and augmented once only, and all of it stays in memory"],
        fix="restart the loader in a generator: for epoch in count(): sampler.set_epoch(epoch); yield from loader",
    )


def _repeats(one: LoaderPass, other: LoaderPass, identity: SampleIdentity) -> bool:
    if other.step == one.step or not same_start(one.samples, other.samples):
        return False
    if [draw.state for draw in one.shuffles[:1]] != [draw.state for draw in other.shuffles[:1]]:
        return False
    if one.loader.iterable:
        return True
    # The dataset may change what an index means from one epoch to the next.
    augments = any(draw.during != "sampler" for draw in one.draws)
    unchanged = any(a.digest == b.digest for a, b in zip(one.delivered, other.delivered, strict=False))
    return identity.same(one, other) and (augments or unchanged)
