"""Which ranks get the same batches, and whether one process was given all of them."""

from collections import defaultdict
from dataclasses import dataclass

from instep.check.scaling.launch_events import ScalingRecords
from instep.check.scaling.layouts.events import Data, IterationStep

Loads = list[list[Data]]  # by iteration


def iterations_of(run: ScalingRecords) -> int:
    """How many every rank finished."""
    return min(len({each.iteration for each in steps}) for steps in run.by_rank(IterationStep))


def steps_per_iteration(run: ScalingRecords) -> int:
    return max(1, *(sum(not each.iteration for each in steps) for steps in run.by_rank(IterationStep)))


def batch_sites(run: ScalingRecords, has_loader: bool) -> list[str]:
    """Those that give something new in each iteration, in the order of their first use."""
    found = []
    for rank in range(run.world):
        for site, loads in _by_site(run, rank).items():
            digests = [tuple(each.digest for each in some) for some in loads[: iterations_of(run)]]
            is_loader = site.startswith("loader")
            if is_loader == has_loader and all(digests) and (is_loader or len(set(digests)) == len(digests)):
                found.append(site)
    return list(dict.fromkeys(found))


@dataclass
class Batches:
    run: ScalingRecords
    site: str  # at which the script takes its batches; empty if it trains on the same data in each iteration

    @classmethod
    def of(cls, run: ScalingRecords, has_loader: bool) -> "Batches":
        return cls(run, next(iter(batch_sites(run, has_loader)), ""))

    def loads(self, rank: int) -> Loads:
        return _by_site(self.run, rank).get(self.site, [])

    @property
    def streams(self) -> dict[int, int]:
        """For each rank that takes batches, the first rank that takes the same."""
        first: dict[tuple[int, ...], int] = {}
        taken = {rank: self.loads(rank)[: iterations_of(self.run)] for rank in range(self.run.world)}
        digests = {rank: tuple(each.digest for some in loads for each in some) for rank, loads in taken.items()}
        return {rank: first.setdefault(own, rank) for rank, own in digests.items() if own}

    @property
    def leaders(self) -> list[int]:
        return sorted(set(self.streams.values())) or [0]

    @property
    def per_iteration(self) -> int:
        """Of one rank. The first iteration may load ahead."""
        loads = self.loads(self.leaders[0])[: iterations_of(self.run)]
        return len(loads[-1]) if loads else 0

    @property
    def sample_shapes(self) -> int:
        """A digest of the one shape that all samples have, or 0."""
        shapes = {each.sample_shapes for some in self.loads(self.leaders[0]) for each in some}
        return shapes.pop() if len(shapes) == 1 else 0

    def checksum(self, ranks: list[int], iteration: int) -> int:
        taken = (each for rank in ranks for some in self.loads(rank)[iteration : iteration + 1] for each in some)
        return sum(each.checksum for each in taken) % (1 << 64)


def _by_site(run: ScalingRecords, rank: int) -> dict[str, Loads]:
    steps = run.of(IterationStep, rank)
    delivered = {key: step.iteration for step in steps for key in step.batches}
    count = len({each.iteration for each in steps})
    found: dict[str, Loads] = defaultdict(lambda: [[] for _ in range(count)])
    data = run.of(Data, rank)
    for each in sorted(data, key=lambda each: (each.key.epoch, each.key.batch) if each.key else (0, 0)):
        if (iteration := delivered.get(each.key, count) if each.key else each.iteration) < count:
            found[each.site][iteration].append(each)
    return found
