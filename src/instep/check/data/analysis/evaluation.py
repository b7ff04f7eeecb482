"""Does an evaluation count each of its samples once?"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from instep.check import events
from instep.check.analysis import blame
from instep.check.analysis.rank_trace import LoaderPass, RankTrace
from instep.check.data.analysis import sharding
from instep.check.data.analysis.sample_identity import SampleIdentity, distinct
from instep.check.launch_events import Rank, Run
from instep.report import Finding
from instep.report.catalogue import finding
from instep.report.places import Place

_TOLERANCE = 1e-6  # relative; a sum in float32 may be rounded differently by this much


def left_out(passes: list[LoaderPass], traces: list[RankTrace], identity: SampleIdentity) -> Finding | None:
    """`drop_last`, or shares that are rounded down, unless another loader evaluates just what is left."""
    first, size = passes[0], passes[0].loader.size or 0
    if not all(each.complete and identity.is_indexed(each) and identity.same(first, each) for each in passes):
        return None
    is_cut = len({each.loader.members for each in passes}) > 1  # each rank has a subset
    if is_cut and (digests := identity.of(first)):
        size = digests.event.size
    seen = distinct(np.concatenate([each.indices for each in passes]))
    evaluations, trained = ([each for trace in traces for each in trace.of(role)] for role in ("eval", "train"))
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
        locations=blame.locations(
            (first.place, "drops the incomplete last batch"), (first.loader.sampler_place, "its sampler")
        ),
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

    @property
    def size(self) -> int:
        return self.total - self.extra

    def counted_at(self, run: Run) -> events.Summed | None:
        """A sum over the ranks that is the number of samples with the padding, where none is that without it."""
        sums = [each for rank in self._others(run) for each in self._sums(rank)]
        if any(self.size in each.numbers for each in sums):
            return None
        return next((each for each in sums if self.total in each.numbers), None)

    def shows_results(self, run: Run) -> bool:
        """Whether anything was seen that may be the evaluation's result."""
        return any(self._sums(rank) or {*self._results(rank)} & _last_lines(rank) for rank in self._others(run))

    def sums_counts(self, run: Run) -> bool:
        """Whether the ranks sum whole numbers only, or the script counts something in what it gathers."""
        summed = [number for each in run.everywhere(events.Summed) for number in each.numbers]
        scalars = [each.value for each in run.everywhere(events.Scalar)]
        return all(number.is_integer() for number in summed or scalars)

    def changed_at(self, run: Run, swapped: Run) -> list[Place | None]:
        """The lines whose results differ between the runs."""
        changed = []
        for ranks in zip(self._others(run), self._others(swapped), strict=False):
            mine, theirs = map(self._results, ranks)
            changed += [place for place, numbers in mine.items() if _differ(numbers, theirs.get(place, []))]
        return changed

    def gathered_at(self, run: Run, result: Place | None) -> Place | None:
        """The last line that gathers before this one computes a number."""
        latest = None
        for event in (event for rank in self._others(run)[:1] for event in rank.events):
            if isinstance(event, events.Gathered):
                latest = event.place
            elif isinstance(event, events.Scalar) and event.place == result:
                return latest
        return None

    def _others(self, run: Run) -> list[Rank]:
        """The padding reaches the other ranks only through a collective."""
        return [rank for rank in run.ranks if rank.number in {each.rank for each in self.passes[:-1]}]

    def _sums(self, rank: Rank) -> list[events.Summed]:
        """A longer tensor may hold a value for each sample, from which the script then removes the repeats."""
        return [each for each in rank.of(events.Summed) if len(each.numbers) < self.size]

    def _results(self, rank: Rank) -> dict[Place | None, list[float]]:
        """By line. One that computes a number for each sample is left out, like a tensor that holds one for each."""
        sums: defaultdict[Place | None, list[float]] = defaultdict(list)
        for summed in self._sums(rank):
            sums[summed.place] += summed.numbers
        scalars: defaultdict[Place | None, list[float]] = defaultdict(list)
        for scalar in rank.of(events.Scalar):
            scalars[scalar.place].append(scalar.value)
        most = min(self.size, events.MOST_SCALARS)
        return sums | {place: each for place, each in scalars.items() if len(each) < most and place not in sums}

    def finding(
        self, evidence: str, place: Place | None = None, gathered: Place | None = None, proven: bool = True
    ) -> Finding:
        first, size = self.passes[0], self.size
        return finding(
            "eval-padding",
            f"evaluation {'counts' if proven else 'runs on'} {self.total:,} samples, where there are {size:,}",
            severity="warning" if proven else "note",
            ranks=[each.rank for each in self.passes],
            locations=blame.locations(
                (first.loader.sampler_place or first.place, "samples are repeated to give all ranks the same number"),
                (gathered if gathered != place else None, "the ranks' results are gathered here"),
                (place, "the repeated samples are counted with the rest"),
                (first.place, "the loader"),
            ),
            details=[evidence, f"they are {blame.share(self.extra, self.total)} of the result, and more on more ranks"],
        )


def _last_lines(rank: Rank) -> set[Place | None]:
    """That compute a number after an evaluation's last batch. One that is read before it cannot be its result."""
    lines: set[Place | None] = set()
    since_forward: set[Place | None] = set()
    for event in rank.events:
        if isinstance(event, events.Scalar):
            since_forward.add(event.place)
        elif isinstance(event, events.Forward):
            lines, since_forward = lines if event.evaluating else lines | since_forward, set()
    return lines | since_forward


def _differ(one: list[float], other: list[float]) -> bool:
    pairs = zip(one, other, strict=False)
    return any(not math.isclose(a, b, rel_tol=_TOLERANCE) and not math.isnan(a) for a, b in pairs)
