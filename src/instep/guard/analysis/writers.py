"""Which of the user's lines wrote to the weights, gradients or hyperparameters on which two ranks differ."""

import re
from collections.abc import Callable, Sequence
from typing import get_args

from instep.guard import events
from instep.guard.analysis.alignment import Alignment
from instep.guard.analysis.rank_groups import GUESS, RankGroup, split_location
from instep.guard.analysis.timeline import Sites, Timeline
from instep.guard.events import Act, MarkerSite
from instep.report import Location

Relevance = Callable[[MarkerSite], int]  # below 0 rules a line out; 0 makes it a last resort

_ABOUT_WEIGHTS = re.compile(r"weight|bias|param|load|\.data|init|\bp\b")


def to_weights(names: Sequence[str]) -> Relevance:
    """Best is a line that has a word of the parameters' own names in it."""
    words = {word for name in names for word in name.split(".") if not word.isdigit()} - {"weight", "bias"}
    return lambda site: 2 * bool(words & {*re.findall(r"\w+", site.source)}) or bool(_ABOUT_WEIGHTS.search(site.source))


def to_buffers(names: Sequence[str]) -> Relevance:
    words = {name.rpartition(".")[2] for name in names}
    return lambda site: 1 if words & {*re.findall(r"\w+", site.source)} else -1


def containing(text: str) -> Relevance:
    return lambda site: 1 if text in site.source else -1


def lacking(text: str) -> Relevance:
    return lambda site: -1 if text in site.source else 1


def since(timeline: Timeline, step: int) -> range:
    """From the start of a step, or from the wrap if the step is negative."""
    if step >= 0:
        starts = [at for at in timeline.positions(events.STEP) if timeline.values[at] <= step]
    else:
        starts = [issue.at for issue in timeline.issues if issue.call.origin == "wrapper"][:1]
    return range(max(starts, default=0), timeline.end)


def branched_since_last_step(sites: Sites, sides: Sequence[RankGroup]) -> tuple[bool, bool]:
    """Whether one side alone took a new branch in the rest of the training loop, and whether one took any after it."""
    (mine, my_later), (theirs, their_later) = (_branches_since_last_step(sites, side.timeline) for side in sides[:2])
    earlier = (side.timeline.tallies_at(max(side.timeline.positions(events.STEP), default=0)) for side in sides[:2])
    return bool((mine ^ theirs).difference(*earlier)), my_later != their_later


def _branches_since_last_step(sites: Sites, timeline: Timeline) -> tuple[set[int], set[int]]:
    """Their markers, up to the end of the training loop and after it."""
    entered, marks, loop_end = set(), [], 0
    for at in timeline.positions(events.MARK, max(timeline.positions(events.STEP), default=0)):
        code = timeline.codes[at]
        if sites[code].kind not in get_args(Act) and not sites.is_muted(code):  # those are placed by a line's text
            marks.append((at, code))
        if sites[code].kind == "loop" and code & 3 == events.TAKEN:
            entered.add(code & ~3)
        elif sites[code].kind == "loop" and not loop_end and code & ~3 not in entered:
            # A loop that never began its body leaves the same markers, so this one must have been running before.
            loop_end = at if code & ~3 | events.TAKEN in timeline.codes[:at] else 0
    return {code for at, code in marks if at < loop_end}, {code for at, code in marks if at > loop_end}


def find(
    alignment: Alignment, sides: Sequence[RankGroup], spans: Sequence[range], kind: Act, relevance: Relevance
) -> tuple[int | None, list[Location]]:
    """The likeliest line within the spans, and the side on which alone it ran, if that is so."""
    sites = alignment.sites
    hits = [
        {code: at for at in span if (code := side.timeline.codes[at]) <= events.BODY and sites[code].kind == kind}
        for side, span in zip(sides, spans, strict=False)
    ]
    scored = []
    for side in (0, 1):
        for code, at in hits[side].items():
            lone, score = code not in hits[1 - side], relevance(sites[code])
            if score >= 0 and not (lone and sites.is_muted(code)):
                # A line that ran while the replicas still agreed is a poorer suspect.
                timeline = sides[side].timeline
                new = code not in (timeline.excerpt.tallies or ()) and code not in timeline.codes[: spans[side].start]
                scored.append((lone and score > 0, score, lone, new, at, code, side))
    if not scored:
        return None, []
    sure, _, lone, _, at, code, side = max(scored)
    if not lone:
        does = "draw random numbers" if kind == "draw" else f"write to the {kind}"
        return None, [sites.location(code, f"{GUESS}this is the last line that seems to {does}")]
    note = f"{'' if sure else GUESS}this ran on {sides[side]}, and not on {sides[1 - side]}"
    split = alignment.splits.get(alignment.gap_of(side, at))
    branch = [split_location(alignment, split, sides, side)] if split and split.site is not None else []
    return side, [sites.location(code, note), *branch]
