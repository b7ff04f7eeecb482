"""Compares the ranks' samples of their weights as they come in, a whole run of samples at a time."""

from array import array
from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field

from instep.guard import events

KEPT_SAMPLES = 1 << 13  # samples by which one rank may lead another and still be compared with it
_KEPT_SPANS = 64


@dataclass
class ReplicaDivergence:
    """The first sample of a replica set on which ranks differ."""

    key: int
    place: int
    ranks: dict[int, list[int]]  # by digest
    since: int = 0  # samples that have differed after it
    agreed_again: bool = False  # elements that differed have agreed again
    parts: set[int] = field(default_factory=set)  # those of the samples that have differed
    copies: frozenset[int] | None = None  # of possible copies, those that these ranks were found to hold

    @property
    def is_final(self) -> bool:
        return _part(next(iter(self.ranks))) == events.FINAL

    def sides(self) -> list[list[int]]:
        return sorted(map(sorted, self.ranks.values()), key=lambda ranks: (len(ranks), -ranks[0]))


class ReplicaComparison:
    def __init__(self) -> None:
        self._replica_sets: dict[int, _SampleLog] = defaultdict(_SampleLog)
        self.divergences: dict[int, ReplicaDivergence] = {}  # by replica set

    def compared(self, leaving_out: Collection[int] = ()) -> int:
        """How many samples two ranks or more have taken."""
        return sum(replica_set.compared for key, replica_set in self._replica_sets.items() if key not in leaving_out)

    def ended_equal(self, leaving_out: Collection[int]) -> bool:
        """Whether the last sample, which has all elements, was compared and agreed."""
        ended = (
            replica_set.compared_final for key, replica_set in self._replica_sets.items() if key not in leaving_out
        )
        return not self.divergences and any(ended)

    def add(self, rank: int, replica_set: int, samples: bytes) -> None:
        """`samples` are pairs of 64-bit words, a key and a digest."""
        words, known = array("q", samples), self._replica_sets[replica_set]
        known.add(rank, words[::2], words[1::2])
        if known.divergence:
            self.divergences[replica_set] = known.divergence


class _SampleLog:
    """The first digest seen for each key. A sample's place is its number in that order."""

    def __init__(self) -> None:
        self.divergence: ReplicaDivergence | None = None
        self.compared, self.compared_final = 0, False
        self._compared_up_to = 0
        self._base, self._keys, self._digests = 0, array("q"), array("q")
        self._places: dict[int, int] = {}
        self._agreed: dict[int, deque[range]] = defaultdict(lambda: deque(maxlen=_KEPT_SPANS))  # places, by rank

    def add(self, rank: int, keys: array, digests: array) -> None:
        done = 0
        while done < len(keys):
            is_first = keys[done] not in self._places
            if is_first:
                self._places[keys[done]] = self._base + len(self._keys)
                self._keys.append(keys[done])
                self._digests.append(digests[done])
            place = self._places[keys[done]]
            at = place - self._base
            count = min(len(keys) - done, len(self._keys) - at)
            theirs, mine = slice(at, at + count), slice(done, done + count)
            if self._digests[at] != digests[done]:
                count = 1
                self._differs(rank, place, digests[done])
            else:
                count = count if (self._keys[theirs], self._digests[theirs]) == (keys[mine], digests[mine]) else 1
                self._agrees(rank, range(place, place + count), is_first)
            done += count
            if not is_first:
                self.compared += max(place + count - max(place, self._compared_up_to), 0)
                self._compared_up_to = max(self._compared_up_to, place + count)
                self.compared_final |= _part(digests[done - 1]) == events.FINAL
        if len(self._keys) > 2 * KEPT_SAMPLES:
            self._base += len(self._keys) - KEPT_SAMPLES
            del self._keys[:-KEPT_SAMPLES], self._digests[:-KEPT_SAMPLES]
            self._places = {key: place for place, key in enumerate(self._keys, self._base)}

    def _agrees(self, rank: int, places: range, is_first: bool) -> None:
        if self.divergence:
            if self.divergence.place in places:
                self.divergence.ranks[self._digests[self.divergence.place - self._base]].append(rank)
            later = (place for place in places if place > self.divergence.place and not is_first)
            parts = {_part(self._digests[place - self._base]) for place in later}
            self.divergence.agreed_again |= not parts.isdisjoint(
                {events.EVERYTHING, events.FINAL, *self.divergence.parts}
            )
        else:
            spans = self._agreed[rank]
            start = spans.pop().start if spans and spans[-1].stop == places.start else places.start
            spans.append(range(start, places.stop))

    def _differs(self, rank: int, place: int, digest: int) -> None:
        if not self.divergence:
            at = place - self._base
            others = [each for each, spans in self._agreed.items() if any(place in span for span in spans)]
            self.divergence = ReplicaDivergence(self._keys[at], place, {self._digests[at]: others}) if others else None
        if self.divergence:
            self.divergence.parts.add(_part(digest))
        if self.divergence and place == self.divergence.place:
            self.divergence.ranks.setdefault(digest, []).append(rank)
        elif self.divergence:
            self.divergence.since += place > self.divergence.place


def _part(digest: int) -> int:
    return digest % (1 << events.PART_BITS)
