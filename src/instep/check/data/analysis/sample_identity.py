"""Which sample each index stands for, and whether two collections of samples share more than they would by chance."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from instep.check import events
from instep.check.analysis.rank_trace import LoaderPass, RankTrace

SMALLEST_SHARE = 0.02  # of samples in common that counts, since real corpora hold a few copies
NEARLY_ALL = 0.9  # of a dataset, since `drop_last` and uneven shares leave a few samples out
FEWEST_DISTINCT = 4  # samples, with which two sequences are not equal by chance

_FEWEST_COMMON_INDICES = 4  # on which two datasets must agree to be taken for one
_CHANCE_MARGIN = 3  # times what chance explains, and so many samples more; a count by chance stays under that
_MOST_COPIES_BY_CHANCE = 3  # a sample with more copies is a constant, such as padding
_SAMPLES_FOR_VARIETY = 256  # a sequence that varies does so within these
_MOST_SPARSE = 64  # marking indices beats sorting them while the largest is under this many times their number


@dataclass
class DatasetDigests:
    """The digested samples of one underlying dataset on one rank."""

    event: events.SampleDigests
    contents: dict[int, int] = field(default_factory=dict)

    @property
    def ignores_index(self) -> bool:
        """With the same draws for each index it gives the same few samples, so it picks them at random."""
        distinct = len({*self.contents.values()})
        return len(self.contents) > 1 and (distinct == 1 or (self.event.drew and 2 * distinct < len(self.contents)))

    def equals(self, other: "DatasetDigests") -> bool:
        common = self.contents.keys() & other.contents.keys()
        enough = len(common) >= min(_FEWEST_COMMON_INDICES, self.event.size)
        alike = all(self.contents[index] == other.contents[index] for index in common)
        return self.event.size == other.event.size and enough and alike

    def at(self, indices: np.ndarray) -> list[int]:
        known = np.fromiter(self.contents, np.int64, len(self.contents))
        return [self.contents[index] for index in known[np.isin(known, indices)].tolist()]


class SampleIdentity:
    def __init__(self, traces: list[RankTrace]) -> None:
        self._by_source: dict[tuple[int, int], DatasetDigests] = {}
        for trace in traces:
            for event in trace.rank.everywhere(events.SampleDigests):
                digests = self._by_source.setdefault((trace.number, event.source), DatasetDigests(event))
                digests.contents.update(zip(event.indices, event.contents, strict=True))

    def of(self, each: LoaderPass) -> DatasetDigests | None:
        return self._by_source.get((each.rank, each.loader.source))

    def is_indexed(self, each: LoaderPass) -> bool:
        """Whether its indices are known, and say which sample is meant."""
        digests = self.of(each)
        return bool(digests and not digests.ignores_index and len(each.indices)) and not each.loader.exact

    def same(self, one: LoaderPass, other: LoaderPass) -> bool:
        """Whether an index means the same sample in both."""
        if (one.rank, one.loader.source) == (other.rank, other.loader.source):
            return True
        mine, theirs = self.of(one), self.of(other)
        if not mine or not theirs:
            return False
        # Scripts open one dataset twice, to give its training and validation subsets different transforms.
        reopened = one.loader.members and other.loader.members and mine.event.size == theirs.event.size
        return mine.equals(theirs) or bool(reopened and mine.event.stored == theirs.event.stored != 0)

    def by_dataset(self, passes: list[LoaderPass]) -> list[list[LoaderPass]]:
        """Those that read the same subset of the same dataset are listed together."""
        found: list[list[LoaderPass]] = []
        for each in passes:
            alike = (own for own in found if own[0].loader.members == each.loader.members and self.same(own[0], each))
            if (holders := next(alike, None)) is None:
                found.append(holders := [])
            holders.append(each)
        return found

    def hold_the_same(self, one: LoaderPass, other: LoaderPass) -> bool:
        """Whether two datasets that differ by index store the same rows, or have more in common than a few copies."""
        mine, theirs = self.of(one), self.of(other)
        if not mine or not theirs:
            return False
        common = {*mine.contents.values()} & {*theirs.contents.values()}
        has_same_rows = mine.event.stored == theirs.event.stored != 0
        return has_same_rows or len(common) > SMALLEST_SHARE * len({*mine.contents.values()})

    def contents(self, each: LoaderPass) -> list[int]:
        """The contents of those of its samples that are known."""
        if each.loader.iterable:
            return each.samples.tolist()
        digests = self.of(each)
        return digests.at(each.indices) if digests and not digests.ignores_index else []

    def are_rich(self, *passes: LoaderPass) -> bool:
        return all((digests := self.of(each)) and digests.event.rich for each in passes)


def shared(one: Sequence[int], other: Sequence[int], rich: bool = False) -> int:
    """How many samples both have, or 0 if the copies within each explain that."""
    counts = Counter(one), Counter(other)
    common = sum(counts[1][content] == 1 for content, count in counts[0].items() if count == 1)
    repeated = (count for each in counts for count in each.values() if count <= _MOST_COPIES_BY_CHANCE)
    copies = sum(count * (count - 1) // 2 for count in repeated)
    pairs = sum(len(each) * (len(each) - 1) // 2 for each in counts)
    chance = (copies + 1) / max(pairs, 1) * len(counts[0]) * len(counts[1])
    least = 1 if rich and not copies else _CHANCE_MARGIN * (chance + 1)
    return common if common >= max(least, SMALLEST_SHARE * min(len(one), len(other))) else 0


def same_start(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether two sequences begin with the same samples in the same order, and have enough variety to tell."""
    length = min(len(one), len(other))
    is_varied = len({*one[: min(length, _SAMPLES_FOR_VARIETY)].tolist()}) >= FEWEST_DISTINCT
    return is_varied and np.array_equal(one[:length], other[:length])


def distinct(samples: np.ndarray) -> np.ndarray:
    """Sorted. Indices are dense, and marking them is many times faster than sorting them."""
    if len(samples) and samples.min() >= 0 and samples.max() < _MOST_SPARSE * len(samples):
        marks = np.zeros(samples.max() + 1, bool)
        marks[samples] = True
        return np.flatnonzero(marks)
    return np.unique(samples)
