"""Compares the ranks' samples of their weights as they come in."""

from dataclasses import dataclass, field

from instep.records.trace import COHORT_SHIFT

_KEPT = 1 << 12


@dataclass
class Parting:
    """The first sample of a cohort on which ranks differ."""

    key: int
    ranks: dict[int, int]  # by digest, with a bit for each rank
    since: int = 0  # samples that have differed after it
    healed: bool = False  # a later one agreed

    def sides(self) -> list[list[int]]:
        sides = ([rank for rank, bit in enumerate(bin(bits)[:1:-1]) if bit == "1"] for bits in self.ranks.values())
        return sorted(sides, key=lambda ranks: (len(ranks), -ranks[0]))


@dataclass
class Replicas:
    partings: dict[int, Parting] = field(default_factory=dict)  # by cohort
    compared: bool = False
    _samples: dict[int, tuple[int, dict[int, int]]] = field(default_factory=dict)  # with their order of arrival
    _arrivals: int = 0

    def add(self, rank: int, key: int, digest: int) -> None:
        self._arrivals += 1
        arrival, seen = self._samples.setdefault(key, (self._arrivals, {}))
        if len(self._samples) > 2 * _KEPT:
            self._samples = dict([*self._samples.items()][_KEPT:])
        is_first, agrees = not seen, digest in seen
        seen[digest] = seen.get(digest, 0) | 1 << rank
        if is_first:
            return
        self.compared = True
        parting = self.partings.get(key >> COHORT_SHIFT)
        if not parting:
            if not agrees:
                self.partings[key >> COHORT_SHIFT] = Parting(key, seen)
        elif arrival > self._samples.get(parting.key, (0,))[0]:
            parting.since += not agrees
            parting.healed |= agrees
