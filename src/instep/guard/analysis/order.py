"""Calls of one shape that ranks make in another order. Nothing hangs: the payloads are mixed up."""

from collections import Counter
from collections.abc import Sequence

from instep.guard import events
from instep.guard.analysis import blame, rank_groups
from instep.guard.analysis.alignment import align
from instep.guard.analysis.rank_groups import RankGroup
from instep.guard.analysis.timeline import IssuedCall, Sites, Timeline, where
from instep.report import Finding, Location, catalogue

LONGEST_SWAP = 16
_KEEP_VALUES_APART = {"all_gather", "gather", "all_to_all"}  # so a script may tell afterwards what each one is


def examine(sides: Sequence[RankGroup]) -> Finding | None:
    """The same call from another line is no fault in itself."""
    return unordered_loop(sides) or _swapped(sides)


def unordered_loop(sides: Sequence[RankGroup]) -> Finding | None:
    """Both ranks are inside a loop over the same set or dict, which gave its items in another order."""
    first, second = sides[0].issue, sides[1].issue
    if not (first and second) or first.call.origin != "user" or "barrier" in first.call.op:
        return None
    sites = Sites(sides[0].timeline.excerpt, sides[1].timeline.excerpt)
    for loop in first.call.loops:
        keys = [
            _running_order(sides[side].timeline, sites, loop, issue.at) for side, issue in enumerate((first, second))
        ]
        if not all(keys) or keys[0] == keys[1] or keys[0] >> 30 != keys[1] >> 30:
            continue
        if any(each.call.carries_objects and loop in each.call.loops for each in sides[0].timeline.issues):
            return None  # the names may travel with the values
        details = [
            f"rank {side.timeline.rank} goes through {', '.join(each.items[:6])}{', ...' * (len(each.items) > 6)}"
            for side, key in zip(sides, keys, strict=False)
            for each in side.timeline.excerpt.orders
            if each.key == key
        ]
        locations = [sites.location(loop, "this has the same items on each rank, in a different order")]
        locations += [
            Location.at(place, "so this combines values that belong to different items")
            for place in first.call.stack[:1]
        ]
        return _finding(
            "unordered-loop",
            "a loop with a collective in it runs in a different order on each rank",
            sides,
            locations,
            details,
        )
    return None


def _running_order(timeline: Timeline, sites: Sites, loop: int, position: int) -> int:
    """The key of the loop's LoopOrder, if the position is inside the loop's body."""
    iteration = loop & events.BODY
    if iteration not in timeline.codes:
        return 0
    ends, inside = {iteration ^ 1, *(site | events.JOIN for site in sites.lineage(iteration))}, False
    for at in range(position, -1, -1):
        code = timeline.codes[at]
        inside |= code == iteration
        if code == loop or code in ends:
            return timeline.values[at] if code == loop and inside else 0
    return 0


def _swapped(sides: Sequence[RankGroup]) -> Finding | None:
    if not (sides[0].issue and sides[1].issue):
        return None
    runs = [_from_here(side.timeline, side.issue) for side in sides[:2] if side.issue]
    texts = [[_text(issue) for issue in run] for run in runs]
    lengths = range(2, min(map(len, texts)) + 1)
    length = next((each for each in lengths if Counter(texts[0][:each]) == Counter(texts[1][:each])), 0)
    if not length or texts[0][0] == texts[1][0]:
        return None
    # A line that gives each rank another call, such as a broadcast from the rank itself, is meant to meet another line.
    if Counter(_calls(runs[0][:length])) != Counter(_calls(runs[1][:length])):
        return None
    for side, run in zip(sides, runs, strict=False):
        side.timeline.end = len(side.timeline.codes) if len(run) <= length else run[length].at
    alignment = align(sides[0].timeline, sides[1].timeline)
    gap = min(alignment.gap_of(side, run[0].at) for side, run in enumerate(runs))
    split, inside = alignment.splits.get(gap), blame.issues_in(alignment, gap, {runs[0][0].call.channel.key})
    # Ranks that take turns, as in `if rank == owner: all_reduce(mine) else: all_reduce(zeros)`, mean it.
    if len(inside[0]) == len(inside[1]) and Counter(map(_text, inside[0])) != Counter(map(_text, inside[1])):
        return None
    locations = [rank_groups.split_location(alignment, split, sides)] if split and split.site is not None else []
    locations += [Location.at(run[0].call.stack[0], f"first on {side}") for side, run in zip(sides, runs, strict=False)]
    details = [
        f"{side.verb('calls', 'call')} {run[0].call.op} at " + ", then ".join(_lines(issue) for issue in run[:length])
        for side, run in zip(sides, runs, strict=False)
    ]
    return _finding("swapped-calls", "ranks made the same calls in a different order", sides, locations, details)


def _from_here(timeline: Timeline, first: IssuedCall) -> list[IssuedCall]:
    return [each for each in timeline.issues if each.at >= first.at and each.call.channel == first.call.channel][
        :LONGEST_SWAP
    ]


def _calls(run: list[IssuedCall]) -> list[tuple[tuple[str, ...], tuple[int, int]]]:
    return [(_text(issue), issue.word) for issue in run]


def _text(issue: IssuedCall) -> tuple[str, ...]:
    return tuple(place.running.strip() for place in issue.call.stack)


def _lines(issue: IssuedCall) -> str:
    return " from ".join(where(place) for place in issue.call.stack[:2])


def _finding(
    slug: str, text: str, sides: Sequence[RankGroup], locations: list[Location], details: list[str]
) -> Finding:
    assert sides[0].issue
    step = sides[0].timeline.step_at(sides[0].issue.at)
    ranks = sorted(rank for side in sides[:2] for rank in side.ranks)
    finding = catalogue.finding(
        slug, f"{text} at step {step}", ranks=ranks, step=step, locations=locations, details=details
    )
    if sides[0].issue.call.op in _KEEP_VALUES_APART:
        finding.severity = "warning"
        finding.details.append("this is harmless if the receivers identify each tensor by its contents")
    return finding
