"""Epochs and loops that are longer on some ranks than on others, and that shortening made equal."""

from collections import defaultdict
from dataclasses import dataclass

from msgspec.structs import replace

from instep.check import events
from instep.check.analysis.rank_trace import passes_by_epoch, rank_traces
from instep.check.launch_events import Run
from instep.report import Finding, Location
from instep.report.places import Place


@dataclass
class Uneven:
    place: Place | None  # of the loop
    lengths: dict[int, int]  # by rank
    names: dict[int, int | str]  # by rank: the loader's number, or the loop's line

    @property
    def longer(self) -> frozenset[tuple[int, int | str]]:
        least = min(self.lengths.values())
        return frozenset((rank, self.names[rank]) for rank, length in self.lengths.items() if length > least)

    def explain(self, hang: Finding) -> Finding:
        """The guard saw the shortened loop, so its counts and steps are not the real job's."""
        if not self.place or hang.slug != "uneven-loop":
            return replace(hang, details=[*hang.details, f"in the real job a loop has {self}"])
        message = "a loop with collectives in it has more iterations on some ranks than on others"
        return replace(hang, message=message, step=None, locations=[Location.at(self.place, f"has {self}")])

    def __str__(self) -> str:
        ends = (pick(self.lengths, key=self.lengths.__getitem__) for pick in (min, max))
        return " and ".join(f"{self.lengths[rank]:,} iterations on rank {rank}" for rank in ends)


def uneven(run: Run) -> list[Uneven]:
    """The first for each line."""
    found = []
    for passes in passes_by_epoch(rank_traces(run), "train", "eval"):
        if all(each.is_over and each.batches for each in passes) and len({len(each.delivered) for each in passes}) == 1:
            lengths = {each.rank: each.batches or 0 for each in passes}
            found.append(Uneven(passes[0].began.place, lengths, {each.rank: each.loader.number for each in passes}))
    loops: defaultdict[Place, dict[int, int]] = defaultdict(dict)
    for rank in run.ranks:
        for each in rank.of(events.Skipped):
            if each.place:
                loops[each.place].setdefault(rank.number, each.iterations)
    found += [Uneven(place, lengths, dict.fromkeys(lengths, place.site)) for place, lengths in loops.items()]
    return [*{each.place: each for each in reversed(found) if each.longer}.values()][::-1]
