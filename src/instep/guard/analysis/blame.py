"""Which of the places where two ranks went different ways is the one that put them out of step."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

from instep.guard import events
from instep.guard.analysis.alignment import Alignment, BranchSplit
from instep.guard.analysis.timeline import IssuedCall
from instep.guard.events import TAKEN, UNTAKEN, BackwardGraph

Token = tuple[int, Hashable, Hashable]  # a position, the count that it adds to, and what it is

_MOST_CANDIDATES = 64


@dataclass(frozen=True)
class SkippedBackward:
    """A branch that kept part of the graph from one rank's backward pass."""

    split: BranchSplit
    side: int  # the one that skipped
    lost: list[str]
    rivals: list[BranchSplit]  # these would explain it too


def first_skew(alignment: Alignment, tokens: Sequence[Iterable[Token]]) -> int | None:
    """The first gap whose tokens differ since the ranks were last level. So a skew that was made up is forgiven."""
    gaps: dict[int, tuple[list[Token], list[Token]]] = {}
    for side in (0, 1):
        for token in tokens[side]:
            if alignment.start[side] <= token[0] < alignment.timelines[side].end:
                gaps.setdefault(alignment.gap_of(side, token[0]), ([], []))[side].append(token)
    culprit, lead = None, Counter[Hashable]()
    for gap in sorted(gaps):
        if not any(lead.values()):
            culprit = None
        first, second = gaps[gap]
        if culprit is None and [token[1:] for token in first] != [token[1:] for token in second]:
            culprit = gap
        lead.update(token[1] for token in first)
        lead.subtract(token[1] for token in second)
    return culprit


def collective_tokens(alignment: Alignment, channels: Collection[int]) -> list[list[Token]]:
    ranks = [timeline.rank for timeline in alignment.timelines]
    return [
        [
            (issue.at, issue.call.channel.key, issue.word)
            for issue in timeline.issues
            if issue.call.channel.key in channels and all(rank in issue.call.channel.members for rank in ranks)
        ]
        for timeline in alignment.timelines
    ]


def issues_in(alignment: Alignment, gap: int, channels: Collection[int]) -> list[list[IssuedCall]]:
    return [
        [
            issue
            for issue in timeline.issues
            if issue.at < timeline.end
            and issue.call.channel.key in channels
            and alignment.gap_of(side, issue.at) == gap
        ]
        for side, timeline in enumerate(alignment.timelines)
    ]


def branches_before(alignment: Alignment, gap: int) -> list[BranchSplit]:
    return [split for split in alignment.splits.values() if split.site is not None and split.gap <= gap]


def is_new(alignment: Alignment, split: BranchSplit) -> bool:
    """Whether the ranks had never diverged in this way before. A branch that did so harmlessly is a poor suspect."""
    earlier = (each for each in alignment.splits.values() if each.gap < split.gap)
    return all({*each.arms} != {*split.arms} for each in earlier) or bool(first_hits(alignment, split))


def agreed_before(alignment: Alignment, split: BranchSplit) -> bool:
    """Whether the ranks have passed this branch before. One that gives each rank its role splits them at once."""
    return split.site is not None and any(
        split.site | role in timeline.codes[: split.start[side]]
        for side, timeline in enumerate(alignment.timelines)
        for role in (TAKEN, UNTAKEN)
    )


def first_hits(alignment: Alignment, split: BranchSplit) -> list[int]:
    """The arms in a stretch that neither rank had ever taken before."""
    sides = list(enumerate(alignment.timelines))
    hits = (code for s, line in sides for code in line.codes[split.start[s] : split.stop[s]] if code <= events.BODY)
    return [
        code
        for code in dict.fromkeys(hits)
        if code & 3 == TAKEN
        and not any(code in (line.excerpt.tallies or ()) or code in line.codes[: split.start[s]] for s, line in sides)
    ]


def backward_passes(alignment: Alignment, gap: int) -> list[tuple[BackwardGraph, int]] | None:
    """Each rank's last graph up to a gap, with the sequence number that it counts from."""
    passes = []
    for side, timeline in enumerate(alignment.timelines):
        found = [at for at in timeline.positions(events.BACKWARD) if alignment.gap_of(side, at) <= gap]
        if not found or (graph := timeline.excerpt.graphs.get(timeline.codes[found[-1]] & events.BODY)) is None:
            return None
        passes.append((graph, timeline.values[found[-1]]))
    return passes


def skipped_backward(alignment: Alignment, gap: int) -> SkippedBackward | None:
    """A stretch whose nodes are the only link from the loss to something that the other rank does not reach."""
    passes = backward_passes(alignment, gap)
    if not passes:
        return None
    reach = [Counter(graph.targets.values()) for graph, _ in passes]
    cuts = []
    for side in (0, 1):
        (graph, base), missed = passes[side], reach[side] - reach[1 - side]
        for split in branches_before(alignment, gap)[-_MOST_CANDIDATES:] if missed else ():
            start, stop = (_sequence_number(alignment, side, at[side]) - base for at in (split.start, split.stop))
            lost = reach[side] - _reached_without(graph, start, stop)
            if lost & missed:
                # A harmless branch may lie on the same path. It has usually split the ranks before, or cuts more.
                rank = is_new(alignment, split), not lost - missed, (lost & missed).total(), split.gap
                cuts.append((rank, split, 1 - side, [*missed]))
    if not cuts:
        return None
    best, split, side, lost_names = max(cuts, key=lambda cut: cut[0])
    rivals = [cut[1] for cut in cuts if cut[0][:3] == best[:3] and cut[1].site != split.site]
    return SkippedBackward(split, side, lost_names, rivals)


def _sequence_number(alignment: Alignment, side: int, position: int) -> int:
    timeline = alignment.timelines[side]
    marked = position < timeline.end and timeline.codes[position] <= events.BODY
    return timeline.values[position] if marked else 1 << 62


def _reached_without(graph: BackwardGraph, start: int, stop: int) -> Counter[str]:
    reached, queue = {0}, [0]
    for node in queue:
        for following in graph.edges[node]:
            number = graph.sequence[following]
            if following not in reached and (number is None or not start <= number < stop):
                reached.add(following)
                queue.append(following)
    return Counter(name for node, name in graph.targets.items() if node in reached)


def guess(alignment: Alignment, gap: int, hint: str) -> BranchSplit | None:
    """Failing proof: a branch that split the ranks in a new way, best one whose text suggests `hint`."""
    sites, scored = alignment.sites, []
    for split in branches_before(alignment, gap)[-_MOST_CANDIDATES:]:
        assert split.site is not None
        fresh = first_hits(alignment, split)
        hinted = any(sites[code].hint == hint for code in (split.site, *fresh))
        new = is_new(alignment, split)
        if new and (hinted or agreed_before(alignment, split) or hint == "cuts-graph"):
            scored.append((hinted, split.gap, split))
    return max(scored, key=lambda each: each[:2])[2] if scored else None


def forgotten_skip(alignment: Alignment) -> tuple[int, int, int] | None:
    """A skip from before the timelines begin: its marker, the side that took it, and how many times more.

    At one and the same collective, a rank that has skipped is further on in its loop than its peer, by just as many
    iterations as it has taken the skipping arm more often.
    """
    if any(timeline.excerpt.tallies is None for timeline in alignment.timelines):
        return None
    sites = alignment.sites
    tallies = [timeline.tallies_at(start) for timeline, start in zip(alignment.timelines, alignment.start, strict=True)]
    found = []
    for side in (0, 1):
        mine, theirs = tallies[side], tallies[1 - side]
        for code, surplus in (mine - theirs).items():
            if code & 3 == events.JOIN or sites[code].kind not in ("if", "except") or sites.is_muted(code):
                continue
            loops = [site | TAKEN for site in sites.lineage(code) if sites[site].kind == "loop"]
            ahead = {mine[loop] - theirs[loop] for loop in loops}
            if mine[code ^ 1] == theirs[code ^ 1] and surplus in ahead:
                found.append((-mine[code], code, side, surplus))
    return max(found)[1:] if found else None
