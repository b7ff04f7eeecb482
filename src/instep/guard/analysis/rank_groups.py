"""The sides of a disagreement, and how a finding speaks of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from instep.guard import events
from instep.guard.analysis.alignment import Alignment, BranchSplit
from instep.guard.analysis.timeline import IssuedCall, Timeline, describe, where
from instep.guard.events import TAKEN, UNTAKEN
from instep.report import Location, Mark, Track, phrases

GUESS = "a guess: "


@dataclass
class RankGroup:
    """Ranks that did the same thing. The first timeline speaks for all; there may be none for some of the others."""

    ranks: list[int]
    timelines: list[Timeline]
    entry: tuple[int, int] | None = None  # the channel and index of the call that they are stuck in
    issue: IssuedCall | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.issue = self.timeline.issue(*self.entry) if self.entry else None
        for timeline in self.timelines if self.entry else ():
            if self.entry and (issue := timeline.issue(*self.entry)):
                timeline.end = issue.at + 1

    @property
    def timeline(self) -> Timeline:
        return self.timelines[0]

    def __str__(self) -> str:
        return phrases.ranks(self.ranks)

    def verb(self, singular: str, plural: str) -> str:
        return f"{self} {singular if len(self.ranks) == 1 else plural}"

    def state(self) -> str:
        if self.issue:
            return f"{self.verb('waits', 'wait')} in {describe(self.issue, self.timeline.snapshot.module)}"
        ended = self.timeline.excerpt.ended
        place = f" at {where(ended.stack[0])}" if ended and ended.stack else ""
        if ended and ended.fate == "unreduced":
            return f'{self} got DDP\'s "Expected to have finished reduction"{place}'
        return f"{self} left the job{place}" if ended else f"{self.verb('is', 'are')} still running"

    def taking(self, marker: int | None) -> list[int]:
        """The ranks known to have gone the first one's way: those that hit the marker just as often."""
        if marker is None:
            return [self.timeline.rank]
        hits = [
            (line.excerpt.tallies or {}).get(marker, 0) + line.codes[: line.end].count(marker)
            for line in self.timelines
        ]
        return [line.rank for line, count in zip(self.timelines, hits, strict=True) if count == hits[0]]


def outcome(alignment: Alignment, split: BranchSplit, side: int) -> str:
    assert split.site is not None
    kind, arm = alignment.sites[split.site].kind, split.arms[side]
    taken = arm is not None and arm & 3 == TAKEN
    if kind == "loop":
        return (
            "continues"
            if taken
            else "ends" + _after_iterations(alignment.timelines[side], split.site, split.start[side])
        )
    words = {
        "except": ("caught an exception", "no exception"),
        "case": ("matches", "does not match"),
        "operand": ("evaluates the rest", "short-circuits"),
    }
    return words.get(kind, ("True", "False"))[not taken]


def _after_iterations(timeline: Timeline, loop: int, position: int) -> str:
    iterations = 0
    for code in reversed(timeline.codes[:position]):
        if code in (loop | events.JOIN, loop | UNTAKEN):
            break
        iterations += code == loop | TAKEN
    else:
        if not timeline.excerpt.from_start:
            return ""
    return f" after {phrases.count(iterations, 'iteration')}"


def split_location(
    alignment: Alignment, split: BranchSplit, sides: Sequence[RankGroup], first: int = 0, prefix: str = ""
) -> Location:
    """The branch, with its value on each side."""
    assert split.site is not None
    values = (
        f"{outcome(alignment, split, side)} on {phrases.ranks(sides[side].taking(split.arms[side]))}"
        for side in (first, 1 - first)
    )
    return alignment.sites.location(split.site, prefix + ", ".join(values))


def odd_side(alignment: Alignment, split: BranchSplit, sides: Sequence[RankGroup]) -> int:
    """The smaller side; between equals, the one that took the branch or left the loop."""
    if len(sides[0].ranks) != len(sides[1].ranks) or split.site is None:
        return int(len(sides[1].ranks) < len(sides[0].ranks))
    took = split.arms[1] == split.site | TAKEN
    return int(took != (alignment.sites[split.site].kind == "loop"))


def tracks(alignment: Alignment, split: BranchSplit | None, sides: Sequence[RankGroup]) -> list[Track]:
    """What each of the two sides did around the split, for the picture."""
    drawn = []
    for side, rank_group in enumerate(sides[:2]):
        timeline = rank_group.timeline
        start = split.start[side] if split else rank_group.issue.at if rank_group.issue else timeline.end
        issues = [issue for issue in timeline.issues if issue.at < timeline.end]
        own = [_mark(issue, issue is rank_group.issue) for issue in issues if issue.at >= start]
        own = own if len(own) <= 6 else [*own[:4], Mark(f"{len(own) - 5} more"), own[-1]]
        if split and split.site is not None:
            note = alignment.sites[split.site].source.strip()
            own.insert(0, Mark(outcome(alignment, split, side), "branch", note))
        own += [] if rank_group.issue else [Mark("ended", "end", rank_group.state())]
        drawn.append(Track(rank_group.ranks, [_mark(issue, False) for issue in issues if issue.at < start][-4:], own))
    return drawn


def _mark(issue: IssuedCall, stuck: bool) -> Mark:
    return Mark(issue.call.op, "wait" if stuck else "call", describe(issue))
