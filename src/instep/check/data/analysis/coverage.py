"""Does a sampler of the user's own yield every sample of its dataset in an epoch?"""

import numpy as np

from instep.check.analysis import blame
from instep.check.analysis.rank_trace import LoaderPass, RankTrace
from instep.check.data.analysis import sharding
from instep.check.data.analysis.sample_identity import SampleIdentity, distinct
from instep.report import Finding
from instep.report.catalogue import finding


def left_out(passes: list[LoaderPass], group: list[RankTrace], identity: SampleIdentity) -> Finding | None:
    """`passes` are one training epoch on each rank of the group. It may be meant, so this is a warning."""
    first, size = passes[0], passes[0].loader.size or 0
    if first.loader.partitions or not all(each.complete and identity.is_indexed(each) for each in passes):
        return None
    if not all(identity.same(first, each) and each.loader.members == first.loader.members for each in passes):
        return None
    seen = _indices(passes)
    if size - len(seen) < sharding.most_dropped_last(passes) or sharding.has_replacement(passes):
        return None
    others = [each for trace in group for each in trace.passes if identity.same(first, each) and len(each.indices)]
    if not np.isin(_indices([each for each in others if each.role != "train"]), seen).all():
        return None  # samplers split the dataset, and the rest is held out
    if first.loader.lists_indices and len(_indices(others)) > len(seen):
        return None  # the script chooses the samples of each epoch
    return finding(
        "samples-dropped",
        f"the sampler gives only {len(seen):,} of the {size:,} samples in an epoch",
        severity="warning",
        ranks=[each.rank for each in passes],
        locations=blame.locations((first.place, "its sampler leaves samples out")),
        fix="have the sampler give every index once; if it is meant to select, wrap the dataset in a Subset",
    )


def _indices(passes: list[LoaderPass]) -> np.ndarray:
    return distinct(np.concatenate([np.empty(0, np.int64), *(each.indices for each in passes)]))
