"""Does an evaluation count each of its samples once?"""

import math
from dataclasses import dataclass

import numpy as np

from instep.check import events
from instep.check.analysis import blame
from instep.check.analysis.rank_trace import LoaderPass, RankTrace
from instep.check.data.analysis import sharding
from instep.check.data.analysis.sample_identity import SampleIdentity, distinct
from instep.check.launch_events import Run
from instep.report import Finding
from instep.report.catalogue import finding
from instep.report.places import Place


def left_out(passes: list[LoaderPass], traces: list[RankTrace], identity: SampleIdentity) -> Finding | None:
    """`drop_last`, or shares that are rounded down, unless another loader evaluates just what is left."""
    first, size = passes[0], passes[0].loader.size or 0
    if not all(each.complete and identity.is_indexed(each) and identity.same(first, each) for each in passes):
        return None
    is_cut = len({each.loader.members for each in passes}) > 1  # each rank has a subset
    if is_cut and (digests := identity.of(first)):
        size = digests.event.size
    seen = distinct(np.concatenate([each.indices for each in passes]))
    evaluations, trained = [each for trace in traces for each in trace.of("eval")], traces[0].of("train")
    tails = [each for each in evaluations if len(each.indices) <= size - len(seen) and identity.same(first, each)]
    missing = size - len(distinct(np.concatenate([seen, *(each.indices for each in tails)])))
    most = len(passes) * (first.batch_size + 1 if first.loader.drops_last else 1)
    if not 0 < missing < min(most, size / 2) or sharding.has_replacement(passes):
        return None
    is_trained_on = any(identity.same(first, each) and each.loader.members == first.loader.members for each in trained)
    return finding(
        "eval-drops-samples",
        f"evaluation leaves out {missing:,} of its {size:,} samples",
        severity="note" if is_trained_on else "error",
        ranks=[each.rank for each in passes],
        locations=blame.locations((first.place, "drops the uneven end"), (first.loader.sampler_place, "its sampler")),
        details=["so the result depends on the batch size and the number of ranks"],
    )


@dataclass
class EvalPadding:
    """An evaluation whose last samples are repeats. That is a fault only if they reach its result."""

    passes: list[LoaderPass]
    extra: int

    @property
    def total(self) -> int:
        return sum(len(each.indices) for each in self.passes)

    @property
    def padded(self) -> LoaderPass:
        """The last rank, whose last sample is padding however the samples were distributed."""
        return self.passes[-1]

    @property
    def ran_whole(self) -> bool:
        return all(each.ran_whole for each in self.passes)

    def counted_at(self, run: Run) -> events.Summed | None:
        """A sum over the ranks that is the number of samples with the padding, where none is that without it."""
        sums = [each for each in run.ranks[0].of(events.Summed) if len(each.numbers) < self.total - self.extra]
        if any(self.total - self.extra in each.numbers for each in sums):
            return None
        return next((each for each in sums if self.total in each.numbers), None)

    def changed_at(self, run: Run, swapped: Run) -> events.Summed | None:
        """A sum that changes when the padding is replaced by other samples."""
        for one, other in zip(*(each.ranks[0].of(events.Summed) for each in (run, swapped)), strict=False):
            pairs = zip(one.numbers, other.numbers, strict=False)
            moved = any(not math.isclose(a, b, rel_tol=1e-6) and not math.isnan(a) for a, b in pairs)
            if moved and len(one.numbers) < self.total - self.extra:  # a longer one may hold a value for each sample
                return one
        return None

    def finding(self, evidence: str, place: Place | None = None, proven: bool = True) -> Finding:
        first, size = self.passes[0], self.total - self.extra
        return finding(
            "eval-padding",
            f"evaluation {'counts' if proven else 'runs on'} {self.total:,} samples, where there are {size:,}",
            severity="warning" if proven else "note",
            ranks=[each.rank for each in self.passes],
            locations=blame.locations(
                (first.loader.sampler_place or first.place, "samples are repeated to give the ranks equal shares"),
                (place, "the repeats are counted with the rest"),
                (first.place, "the loader"),
            ),
            details=[evidence, f"they are {blame.share(self.extra, self.total)} of the result, and more on more ranks"],
        )
