"""Learns from values which ranks hold copies of each parameter of a split model, and compares those.

Ranks that begin with equal values of a parameter are followed together. When they diverge, `Layouts` says whether they
held copies, or shards that only began equal, as zeros and ones do.
"""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import NamedTuple

from instep.guard import events
from instep.guard.analysis.layouts import Layouts, PairHistory
from instep.guard.analysis.replicas import KEPT_SAMPLES, ReplicaDivergence
from instep.guard.events import OptimizerLayout, Parameter
from instep.instrument.topology import Ranks

_LEAD = 32  # samples for which a set waits for ranks that have others, and so are probably other stages
_MOST_SIDES, _MOST_PEERS = 8, 64  # when ranks diverge, one of each side is tried against so many of the others
_WHOLE_SAMPLES = 3  # the first ones, in which every rank has the same slice of every parameter


class _Row(NamedTuple):
    """Digests, which are 0 for zeros and where there is no gradient."""

    weights: int
    gradient: int


_Rows = dict[int, _Row]  # by parameter


@dataclass
class _Sample:
    part: int
    rows: dict[int, _Rows] = field(default_factory=dict)  # by rank


class TiedDivergence(NamedTuple):
    """An embedding on one stage and another parameter on a later one began equal, and then diverged."""

    embedding: Parameter
    ranks: Ranks


class CopyComparison:
    def __init__(self, world: int) -> None:
        self.layouts = Layouts(world)
        self.tied: list[TiedDivergence] = []
        self._world = world
        self._sets: dict[int, _PossibleCopies] = {}
        self._first: defaultdict[tuple[int, int], list[_Rows]] = defaultdict(list)  # of stages, by rank and set
        self._tied_samples: int | None = None

    def __contains__(self, replica_set: int) -> bool:
        return replica_set in self._sets

    @property
    def compared(self) -> int:
        """How many samples had a parameter that several ranks hold."""
        return max(sum(each.compared for each in self._sets.values()), self._tied_samples or 0)

    @property
    def ended_equal(self) -> bool:
        return any(each.compared_final for each in self._sets.values())

    @property
    def undecided(self) -> int:
        """How many parameters began equal and then diverged, where nothing tells whether they are shards."""
        return sum(len(each.undecided) for each in self._sets.values())

    @property
    def nothing_is_replicated(self) -> bool:
        return self.layouts.is_one_split_model and not self.undecided and all(s.began for s in self._sets.values())

    def describe(self, rank: int, layout: OptimizerLayout) -> None:
        self.layouts.add(rank, layout)
        for key in layout.parameters:
            self._sets.setdefault(key, _PossibleCopies(key, self.layouts)).ranks.add(rank)

    def add(self, rank: int, replica_set: int, words: bytes) -> None:
        """`words` are pairs of a code and a value: the ROW events of each sample, and then its SAMPLE."""
        logged, rows = array("q", words), _Rows()
        for code, value in zip(logged[::2], logged[1::2], strict=True):
            if code & ~events.BODY == events.ROW:
                index, gradient = events.row_of(code)
                rows[index] = _Row(value, gradient)
                continue
            pending, part = self._sets[replica_set].pending, value % (1 << events.PART_BITS)
            pending.setdefault(code, _Sample(part)).rows[rank] = rows
            if self.layouts.is_stage(rank) and part != events.FINAL:
                first = self._first[rank, replica_set]
                first += [rows] * (len(first) < _WHOLE_SAMPLES)
            rows = {}

    def compare(self, closing: bool) -> dict[int, ReplicaDivergence]:
        """Compare the samples that have come from all their ranks. The result is by replica set."""
        for each in self._sets.values():
            each.compare(self._world, closing)
        if self._tied_samples is None and self._first and (closing or self._has_all_first_samples):
            self._compare_tied()
        return {key: each.divergence for key, each in self._sets.items() if each.divergence}

    @property
    def _has_all_first_samples(self) -> bool:
        ranks = {rank for rank, _ in self._first}
        return len(ranks) == self._world and all(len(each) == _WHOLE_SAMPLES for each in self._first.values())

    def are_replicas(self, replica_set: int, one: int, other: int) -> bool:
        """Whether the two ranks hold the same values of all these parameters."""
        return all(any(one in ranks and other in ranks for ranks in each) for each in self._sets[replica_set].equal)

    def _compare_tied(self) -> None:
        """Stages hold other parameters, so a weight that two of them share is found by its values."""
        self._tied_samples = 0
        holders = defaultdict(list)
        for (rank, key), samples in self._first.items():
            for index, row in samples[0].items():
                if len((copy := self.layouts.parameter(rank, key, index)).shape) > 1 and row.weights:
                    holders[row.weights, copy.shape].append((rank, copy, [each[index] for each in samples]))
        for (rank, copy, rows), *others in holders.values():
            for other, its_copy, its_rows in others:
                embedding = copy.embedding or its_copy.embedding
                is_head = bool(copy.embedding) != bool(its_copy.embedding)
                is_proven = bool(rows[0].gradient) and rows[0] == its_rows[0]
                if not (self.layouts.are_stages(rank, other) and (is_head or is_proven)):
                    continue
                self._tied_samples = min(len(rows), len(its_rows))
                if embedding and any(a.weights != b.weights for a, b in zip(rows, its_rows, strict=False)):
                    self.tied = self.tied or [TiedDivergence(embedding, (rank, other))]


class _PossibleCopies:
    """The parameters of one optimizer, on all ranks whose optimizers have parameters of the same names."""

    def __init__(self, key: int, layouts: Layouts) -> None:
        self.ranks: set[int] = set()
        self.pending: dict[int, _Sample] = {}  # by the code of its SAMPLE
        self.equal: list[list[Ranks]] = []  # for each parameter, the groups of ranks on which it has always been equal
        self.undecided: set[int] = set()
        self.divergence: ReplicaDivergence | None = None
        self.compared, self.compared_final = 0, False
        self._key, self._layouts = key, layouts
        self._initial: dict[int, _Rows] = {}
        self._proven: defaultdict[int, set[Ranks]] = defaultdict(set)  # ranks that had equal weights and gradients
        self._diverged: list[int] = []
        self._histories: dict[tuple[int, int], PairHistory] = {}  # for the sample at hand

    @property
    def began(self) -> bool:
        return bool(self._initial)

    def compare(self, world: int, closing: bool) -> None:
        while self.pending:
            code, sample = next(iter(self.pending.items()))
            others_have_none = self._layouts.has_all_ranks and len(self.pending) >= _LEAD
            ranks_are_known = self.began or len(self.ranks) == world or others_have_none
            is_complete = ranks_are_known and len(sample.rows) == len(self.ranks)
            if not (is_complete or closing or len(self.pending) > KEPT_SAMPLES):
                return
            del self.pending[code]
            self._histories.clear()
            if self.divergence:
                self._follow(self.divergence, sample)
            elif self.began:
                self._refine(code & events.BODY, sample)
            else:
                self._begin(code & events.BODY, sample)

    def _begin(self, key: int, sample: _Sample) -> None:
        self._initial, ranks = sample.rows, tuple(sorted(sample.rows))
        never_equal: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        for index in sample.rows[ranks[0]]:
            holders = tuple(rank for rank in ranks if all(self._layouts.parameter(rank, self._key, index).shape))
            self.equal.append([each for each in _grouped(holders, sample, index, "weights") if len(each) > 1])
            self._prove(index, sample)
            # A bias that each shard adds to a partial sum gets the same gradient on all, but a matrix does not.
            is_matrix = len(self._layouts.parameter(ranks[0], self._key, index).shape) > 1
            for one, *others in _grouped(ranks, sample, index, "gradient") if is_matrix else ():
                for other in others:
                    if sample.rows[one][index] != sample.rows[other][index] and self._is_open(index, one, other):
                        never_equal[one, other].append(index)
        self._report(key, sample, never_equal)

    def _refine(self, key: int, sample: _Sample) -> None:
        indices = list(next(iter(sample.rows.values())))
        splits, was_compared = [], False
        for index in indices:
            refined = []
            for ranks in self.equal[index]:
                sides = _grouped(ranks, sample, index, "weights")
                refined += [each for each in sides if len(each) > 1] if len(sides) > 1 else [ranks]
                splits += [(index, sides)] * (len(sides) > 1)
                was_compared = was_compared or any(self._are_trained_together(each, index, sample) for each in sides)
            self.equal[index] = refined
        diverged: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        for index, sides in splits:
            for at, (one, *_) in enumerate(islice(sides, _MOST_SIDES)):
                peers = (rank for ranks in zip_longest(*sides[at + 1 :]) for rank in ranks if rank is not None)
                for other in islice(peers, _MOST_PEERS):
                    if self._is_open(index, one, other) and self._held_copies(index, one, other):
                        diverged[one, other].append(index)
        for index in indices:
            self._prove(index, sample)
        self.compared += was_compared
        self.compared_final |= was_compared and sample.part == events.FINAL
        self._report(key, sample, diverged)

    def _is_open(self, index: int, one: int, other: int) -> bool:
        """Ranks for which DDP or a DTensor answers are compared by what that declares."""
        return not self._layouts.is_declared(self._key, index, one, other)

    def _are_trained_together(self, ranks: Ranks, index: int, sample: _Sample) -> bool:
        is_trained = sample.rows[ranks[0]][index].gradient or (sample.part == events.FINAL and self.compared)
        return bool(is_trained) and any(self._is_open(index, ranks[0], other) for other in ranks[1:])

    def _prove(self, index: int, sample: _Sample) -> None:
        """Equal values prove nothing, since shards may begin equal. Equal gradients as well do."""
        for ranks in self.equal[index]:
            if ranks not in self._proven[index]:
                self._proven[index] |= {each for each in _grouped(ranks, sample, index, "gradient") if len(each) > 1}

    def _held_copies(self, index: int, one: int, other: int) -> bool:
        if (one, other) not in self._histories:
            mine, theirs = self._initial[one], self._initial[other]
            self._histories[one, other] = PairHistory(
                began_different={at for at in mine if mine[at].weights != theirs[at].weights},
                began_zero={at for at in mine if not mine[at].weights},
                proven={at for at, proven in self._proven.items() if any(one in g and other in g for g in proven)},
            )
        verdict = self._layouts.hold_copies(self._key, index, one, other, self._histories[one, other])
        self.undecided.update([index] if verdict is None else [])
        return bool(verdict)

    def _report(self, key: int, sample: _Sample, diverged: dict[tuple[int, int], list[int]]) -> None:
        if diverged:
            (one, other), self._diverged = next(iter(diverged.items()))
            kept = [at for at, groups in enumerate(self.equal) if any(one in g and other in g for g in groups)]
            sides = {sample.part: [one], sample.part | 1 << events.PART_BITS: [other]}
            self.divergence = ReplicaDivergence(key, 0, sides, copies=frozenset([*kept, *self._diverged]))

    def _follow(self, divergence: ReplicaDivergence, sample: _Sample) -> None:
        """The script may average its replicas now and then."""
        divergence.since += 1
        mine, theirs = (sample.rows.get(ranks[0], {}) for ranks in divergence.sides())
        seen = [index for index in self._diverged if index in mine and index in theirs]
        is_trained = sample.part == events.FINAL or any(mine[index].gradient for index in seen)
        if seen and is_trained and all(mine[index].weights == theirs[index].weights for index in seen):
            divergence.agreed_again = True
            self.compared += 1


def _grouped(ranks: Ranks, sample: _Sample, index: int, by: str) -> list[Ranks]:
    """Ranks that have the same digest. Those without a gradient are in no group by that."""
    groups: defaultdict[int, list[int]] = defaultdict(list)
    for rank in ranks:
        if (row := sample.rows.get(rank, {}).get(index)) and (by == "weights" or row.gradient):
            groups[getattr(row, by)].append(rank)
    return [tuple(each) for each in groups.values()]
