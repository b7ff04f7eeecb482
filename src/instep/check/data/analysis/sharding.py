"""Do the ranks and their workers divide an epoch among themselves?"""

from collections import defaultdict
from itertools import combinations

import numpy as np

from instep.check.analysis import blame
from instep.check.analysis.rank_trace import PERMUTATIONS, LoaderPass, RankTrace
from instep.check.data.analysis.sample_identity import (
    FEWEST_DISTINCT,
    NEARLY_ALL,
    SMALLEST_SHARE,
    SampleIdentity,
    distinct,
    same_start,
    shared,
)
from instep.report import Finding, phrases
from instep.report.catalogue import finding

_PICKS = frozenset({"choice", "choices", "sample", "integers", "randint", "multinomial", "random_"})
_SMALLEST_OVERLAP = 0.05  # of the samples compared; padding and copies in the data stay under it
_SMALLEST_STREAM_OVERLAP = 0.1  # a stream is padded by whole batches, and may be read only in part
_STREAM_FIX = (
    "have `__iter__` yield only this rank's shard: islice(samples, rank, None, world_size), or a subset of the files"
)
_SEED_FIX = "use the same seed on every rank, or give the sampler a seed of its own, such as the Trainer's `data_seed`"


def across_workers(each: LoaderPass) -> Finding | None:
    by_worker: defaultdict[int | None, list[int]] = defaultdict(list)
    for batch in each.arrived:
        by_worker[batch.worker] += batch.contents
    for one, other in combinations(by_worker.values(), 2):
        if same_start(np.array(one), np.array(other)) or (each.complete and 2 * shared(one, other) > len(one)):
            return finding(
                "workers-overlap",
                "the workers of one loader yield the same samples",
                ranks=[each.rank],
                locations=blame.locations(
                    (each.loader.stream_place, "each worker runs this on its own copy of the dataset"),
                    (each.place, "this loader has several workers"),
                ),
                details=["every sample is trained on once for each worker, in neighbouring batches"],
            )
    return None


def across_ranks(passes: list[LoaderPass], traces: dict[int, RankTrace], identity: SampleIdentity) -> Finding | None:
    """`passes` are one epoch of one loader, on each rank of a data-parallel group."""
    first = passes[0]
    if first.loader.iterable:
        return _streams(passes)
    if not all(identity.same(first, other) for other in passes[1:]):
        return _other_datasets(passes, traces, identity)
    if not first.loader.partitions and copies_in_a_row(passes) not in (1, len(passes)):
        return None
    if identical := _identical_pair(passes):
        return _same_batches(passes, identical)
    if has_replacement(passes):
        return _first_shuffles(passes, traces)
    sets = [distinct(each.indices) for each in passes]
    total, union = sum(map(len, sets)), len(distinct(np.concatenate(sets)))
    if total == union or padding(passes) or union < len(passes):
        return _dropped(passes, union, identity) if first.role == "train" else None
    if all(each.complete for each in passes) and all(len(each) >= NEARLY_ALL * union for each in sets):
        return _each_reads_all(passes, union)
    takes_most = all(each.complete for each in passes) and 2 * total >= (first.loader.size or 0)
    if first.loader.partitions or takes_most:
        return _overlap(passes, traces, f"{total - union:,} of the {total:,} samples of an epoch", total - union, total)
    return None


def copies_in_a_row(passes: list[LoaderPass]) -> int:
    """Repeated augmentation yields each index several times in a row, so that its copies reach different ranks.

    With one copy for each rank it looks like no division at all. Only another number of ranks tells them apart.
    """
    length = min(len(each.indices) for each in passes)
    interleaved = np.stack([each.indices[:length] for each in passes], 1).ravel()
    runs = np.diff(np.flatnonzero(np.diff(interleaved)))
    return int(runs[0]) if len(runs) > 1 and (runs == runs[0]).all() else 1


def may_repeat_on_purpose(passes: list[LoaderPass]) -> bool:
    """The user's sampler gives every rank the same indices, and each rank augments them differently."""
    loader = passes[0].loader
    if loader.iterable or loader.partitions or not (loader.sampler_classes or loader.lists_indices):
        return False
    first_batches = {each.delivered[0].digest for each in passes if each.delivered}
    return copies_in_a_row(passes) == len(passes) == len(first_batches)


def _first_shuffles(passes: list[LoaderPass], traces: dict[int, RankTrace]) -> Finding | None:
    """A sampler without epochs still divides each permutation of the dataset, so the first is judged as an epoch."""
    size = passes[0].loader.size or 0
    shares = [each.indices[: size // len(passes)] for each in passes]
    if not all(_yields_a_share(each, share, size) for each, share in zip(passes, shares, strict=True)):
        return None
    total = sum(map(len, shares))
    twice = total - len(distinct(np.concatenate(shares)))
    if twice <= max(_SMALLEST_OVERLAP * total, len(passes)):
        return None
    return _overlap(passes, traces, f"{twice:,} of the first {total:,} samples", twice, total)


def _yields_a_share(each: LoaderPass, share: np.ndarray, size: int) -> bool:
    """It permutes the whole dataset again and again, and yields a rank's share of each permutation, but not all."""
    permutations = sum(draw.name in PERMUTATIONS and draw.shape[:1] == (size,) for draw in each.shuffles)
    if each.loader.replacement or permutations < 2 or len(each.indices) < size:
        return False
    return len(distinct(share)) == len(share) and len(distinct(each.indices[:size])) < size


def never_read(passes: list[LoaderPass], traces: dict[int, RankTrace]) -> Finding | None:
    """One rank reads its stream for all, as under Accelerate, so what only the other ranks' streams hold is lost."""
    readers = [each for each in passes if each.delivered]
    if len(readers) != 1 or (reader := readers[0]).role != "train":
        return None
    if not any(_holds_other_samples(each, reader, traces) for each in passes if each is not reader):
        return None
    return finding(
        "samples-dropped",
        f"only rank {reader.rank}'s shard of the stream is trained on",
        ranks=[each.rank for each in passes],
        locations=blame.locations(
            (reader.loader.stream_place, "yields different samples on each rank"),
            (reader.began.place, f"reads rank {reader.rank}'s stream alone, and divides its batches"),
        ),
        fix="have `__iter__` yield every sample on every rank, since the framework divides them",
    )


def _holds_other_samples(unread: LoaderPass, reader: LoaderPass, traces: dict[int, RankTrace]) -> bool:
    if len({*unread.samples.tolist()}) < FEWEST_DISTINCT:
        return False
    # With other draws it may be the same data in another order, or data that the rank makes up.
    own = (*traces[unread.rank].setup_draws, *unread.draws[:1])
    if blame.unshared(own, (*traces[reader.rank].setup_draws, *reader.draws)):
        return False
    return bool(np.isin(unread.samples[: len(reader.samples)], reader.samples).mean() <= _SMALLEST_STREAM_OVERLAP)


def padding(passes: list[LoaderPass]) -> int:
    """How many samples were repeated at the end of the epoch to give the ranks equal shares."""
    if not all(each.complete for each in passes):
        return 0
    every, batch = np.concatenate([each.indices for each in passes]), max(each.batch_size for each in passes)
    union = len(distinct(every))
    extra = len(every) - union
    if not 0 < extra < min(len(passes) * batch, union):
        return 0
    heads = np.concatenate([each.indices[: -(1 if extra < len(passes) else batch)] for each in passes])
    covers = extra < len(passes) or union == passes[0].loader.size
    return extra if covers and len(distinct(heads)) == len(heads) else 0


def has_replacement(passes: list[LoaderPass]) -> bool:
    """Whether the sampler draws with replacement, so that an epoch need not hold every sample."""
    for each in passes:
        picks = [draw for draw in each.shuffles if draw.name in _PICKS and (draw.shape or draw.name != "random_")]
        body = each.indices[: -each.batch_size]
        if each.loader.replacement or len(distinct(body)) < len(body):
            return True
        if picks and not any(draw.name in PERMUTATIONS for draw in each.shuffles):
            return True
    return False


def _identical_pair(passes: list[LoaderPass]) -> tuple[LoaderPass, LoaderPass] | None:
    return next((pair for pair in combinations(passes, 2) if same_start(pair[0].samples, pair[1].samples)), None)


def _is_divided_later(one: LoaderPass, other: LoaderPass) -> bool:
    """Scripts may load the global batch on every rank and then keep a slice of it, or every n-th batch."""
    pairs = [(a, b) for a, b in zip(one.iterations, other.iterations, strict=False) if a.rows and b.rows]
    if not pairs or any(a.backward.loss == b.backward.loss for a, b in pairs[:1]):
        return False
    if all(2 * len({*a.rows} & {*b.rows}) > len({*a.rows}) for a, b in pairs):
        return False
    if not pairs[0][0].backward.is_scalar:  # a stage's calls are on micro-batches, and on other stages' activations
        mine, theirs = ({call.inputs for pair in pairs for call in pair[side].forwards} for side in (0, 1))
        return len(mine & theirs) < len({a.batch for a, _ in pairs})
    inputs = [
        [*each.draws, *(d for t in each.iterations for d in t.draws if d.during != "forward")] for each in (one, other)
    ]
    gets_whole_batches = one.arrived and any(size % one.arrived[0].size == 0 for size in pairs[0][0].sizes)
    gets_every_batch = 3 * len(one.iterations) > 2 * len(one.delivered)  # every n-th would be half of them at most
    only_augmentation_differs = blame.unshared(*inputs) and gets_whole_batches and gets_every_batch
    return not only_augmentation_differs


def _same_batches(passes: list[LoaderPass], identical: tuple[LoaderPass, LoaderPass]) -> Finding | None:
    first = identical[0]
    if first.role != "train" or _is_divided_later(*identical):
        return None
    ranks = [each.rank for each in passes if same_start(first.samples, each.samples)]
    loader, fix = first.loader, {}
    if loader.iterable:
        noted, fix = [(loader.stream_place, "yields the same samples on every rank")], {"fix": _STREAM_FIX}
    elif loader.sampler_place:
        noted = [(loader.sampler_place, "gives each of these ranks the same shard")]
        fix = {"fix": "give the sampler this process's global rank and the world size, or leave both out"}
    else:
        draw = blame.own_shuffle(first)
        noted = [(blame.place(draw), "generates the same indices on every rank")]
        if has_replacement(passes):
            fix = {"fix": "give the sampler a generator that is seeded by the rank, or wrap it in instep.distribute()"}
    return finding(
        "same-batches",
        f"{phrases.ranks(ranks)} train on the same batches",
        ranks=ranks,
        step=first.step,
        locations=blame.locations(*noted, (first.place, "nothing divides this loader's samples among the ranks")),
        details=[
            f"{len(ranks)} ranks do the work of one: the effective batch size is no larger, and an epoch no shorter"
        ],
        **fix,
    )


def _each_reads_all(passes: list[LoaderPass], size: int) -> Finding | None:
    first = passes[0]
    if first.role != "train":
        return None
    endless = any(each.began.cycled for each in passes)
    return finding(
        "same-batches",
        f"every rank reads all {size:,} samples in each epoch, in an order of its own",
        severity="note" if endless else "error",
        ranks=[each.rank for each in passes],
        locations=blame.locations(
            (first.loader.stream_place, "yields every sample on every rank"),
            (first.place, "nothing divides this loader's samples among the ranks"),
        ),
        details=[f"an epoch trains on each sample {len(passes)} times, and adding ranks does not shorten it"],
        **({"fix": _STREAM_FIX} if first.loader.iterable else {}),
    )


def _streams(passes: list[LoaderPass]) -> Finding | None:
    if identical := _identical_pair(passes):
        return _same_batches(passes, identical)
    return next(filter(None, (_stream_pair(*pair, passes) for pair in combinations(passes, 2))), None)


def _stream_pair(first: LoaderPass, second: LoaderPass, passes: list[LoaderPass]) -> Finding | None:
    one, other, batch = first.samples.tolist(), second.samples.tolist(), first.batch_size
    picks = any(draw.name in _PICKS for draw in first.draws) and not first.shuffles
    if picks or len(one) - len({*one}) > SMALLEST_SHARE * len(one):  # it draws with replacement
        return None
    common = shared(one, other)
    if common < max(int(_SMALLEST_STREAM_OVERLAP * len(one)), 2 * batch // len(passes), 1):
        return None
    if first.complete and all(shared(one, each.samples.tolist()) >= NEARLY_ALL * len(one) for each in passes):
        return _each_reads_all(passes, len(one))
    if not first.ended or (first.complete and not shared(one[:-batch], other[:-batch])):
        return None  # an endless stream has no epochs, and a padded one repeats only its last batch
    return _overlap(passes, {}, f"{common:,} of the {len(one):,} samples read on rank {first.rank}", common, len(one))


def _overlap(passes: list[LoaderPass], traces: dict[int, RankTrace], which: str, part: int, whole: int) -> Finding:
    first, ranks = passes[0], [traces[each.rank] for each in passes if each.rank in traces]
    loader, draw = first.loader, blame.own_shuffle(first)
    note, fix = "selects each rank's shard", {}
    place = blame.place(draw) or loader.sampler_place or loader.stream_place
    if any(blame.unshared(first.shuffles, each.shuffles) for each in passes):
        note = "each rank shuffles differently, and then takes its shard"
        if not place and (place := blame.unshared_seeding(ranks)):  # a framework's sampler takes its seed from torch's
            note, fix = "gives each rank another seed, which the shuffle may come from (a guess)", {"fix": _SEED_FIX}
    elif draw := blame.unshared_permutation(ranks, loader.size or 2):
        place, note = draw.place, "each rank shuffles differently here"
        fix = {"fix": "shuffle with a generator that has the same seed on every rank: torch.Generator().manual_seed(0)"}
    elif any(loader.members != each.loader.members for each in passes):
        place, note, fix = loader.split_place, "this subset differs between the ranks", {"fix": blame.SPLIT_FIX}
    seeded = "seeded here" if draw and draw.origin.seeded else ""
    return finding(
        "ranks-overlap",
        f"the ranks' shards of the {'training' if first.role == 'train' else 'evaluation'} data overlap",
        ranks=[each.rank for each in passes],
        locations=blame.locations((place, note), (blame.seeding(draw), seeded), (first.place, "the loader")),
        details=[f"{which} ({blame.share(part, whole)}) are also read by another rank, and others are left out"],
        **fix,
    )


def _dropped(passes: list[LoaderPass], union: int, identity: SampleIdentity) -> Finding | None:
    loader, size = passes[0].loader, passes[0].loader.size or 0
    if len({each.loader.members for each in passes}) > 1:
        return _divided_twice(passes, identity)
    if not loader.partitions or not all(each.complete for each in passes):
        return None
    if size - union < most_dropped_last(passes):
        return None
    return _samples_dropped(passes, f"only {union:,} of {size:,} samples are trained on in an epoch")


def most_dropped_last(passes: list[LoaderPass]) -> int:
    """`drop_last`, in the sampler and in the loader, leaves out fewer samples than this."""
    return len(passes) * (max(each.batch_size for each in passes) + 1)


def _samples_dropped(passes: list[LoaderPass], message: str, **fields: object) -> Finding:
    first = passes[0]
    is_divided_unseen = not (first.loader.sampler_place or first.loader.sampler_classes or first.loader.lists_indices)
    return finding(
        "samples-dropped",
        message,
        ranks=[each.rank for each in passes],
        locations=blame.locations(
            (first.loader.sampler_place, "divides samples that are divided elsewhere too, or among too many ranks"),
            (first.place, "the framework divides this loader's samples" if is_divided_unseen else "the loader"),
        ),
        **fields,
    )


def _other_datasets(passes: list[LoaderPass], traces: dict[int, RankTrace], identity: SampleIdentity) -> Finding | None:
    """The ranks' datasets differ: each has its own shard, or its own order of the same samples."""
    if has_replacement(passes):
        return None
    pairs = [pair for pair in combinations(passes, 2) if not identity.same(*pair)]
    for first, second in pairs:
        one, other = identity.contents(first), identity.contents(second)
        common = shared(one, other, identity.are_rich(first, second))
        if common > max(_SMALLEST_OVERLAP * len(one), len(passes)):
            which = f"by content, {common:,} of the {len(one):,} samples compared on rank {first.rank}"
            return _overlap([first, second], traces, which, common, len(one))
    first, second = pairs[0]
    pair = traces[first.rank], traces[second.rank]
    if first.role != "train" or _makes_up_data(first, *pair) or not (dropped := _divided_twice(passes, identity)):
        return None
    if blame.unshared_permutation(pair, first.loader.size or 2):
        return _overlap([first, second], traces, "by estimate, some samples of each rank", len(passes) - 1, len(passes))
    return None if identity.hold_the_same(first, second) else dropped


def _makes_up_data(each: LoaderPass, trace: RankTrace, other: RankTrace) -> bool:
    """Of data that each rank computes or draws for itself, nothing is lost. One number may change every sample."""
    private = blame.unshared(trace.setup_draws, other.setup_draws)
    is_drawn = any(draw.name not in PERMUTATIONS and not draw.is_a_librarys for draw in private)
    return is_drawn or not (each.loader.stores_rows or each.loader.stores_table)


def _divided_twice(passes: list[LoaderPass], identity: SampleIdentity) -> Finding | None:
    """The ranks hold different shards. Those that hold the same one, as on one node, must read it whole together."""
    loader, shards = passes[0].loader, identity.by_dataset(passes)
    if not all(each.complete for each in passes):
        return None
    size = sum(holders[0].loader.size or 0 for holders in shards)
    read = sum(len(distinct(np.concatenate([each.indices for each in holders]))) for holders in shards)
    if size - read < most_dropped_last(passes):
        return None
    # Unlike a DistributedSampler, another may mean to select. It divides if it leaves each rank a rank's share.
    is_own = not loader.partitions and bool(loader.sampler_classes or loader.lists_indices)
    offsets = (abs(len(each.indices) - (each.loader.size or 0) / len(passes)) / each.batch_size for each in passes)
    if not loader.partitions and max(offsets) > 1:
        return None
    if is_own and any(2 * np.isin(a.indices, b.indices).sum() > len(a.indices) for a, b in combinations(passes, 2)):
        return None
    return _samples_dropped(
        passes,
        f"the ranks' shards are divided again, so only {read:,} of {size:,} samples are trained on in an epoch",
        severity="warning" if is_own else "error",
        fix="give every rank the whole dataset, or have each read its own shard whole, with nothing to divide it again",
    )
