"""Turns a proof that ranks disagree into a finding that names the line."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from instep.guard import events
from instep.guard.analysis import blame, order, rank_groups
from instep.guard.analysis.alignment import Alignment, BranchSplit, align
from instep.guard.analysis.rank_groups import GUESS, RankGroup, odd_side, split_location
from instep.guard.analysis.timeline import IssuedCall, Sites, Timeline
from instep.report import Finding, Location, catalogue, phrases
from instep.report.places import Place


@dataclass
class _HangCause:
    slug: str
    side: int  # the side at fault
    message: str  # with {ranks} and {step} still to fill in
    locations: list[Location]
    details: list[str] = field(default_factory=list)
    split: BranchSplit | None = None


def explain(sides: Sequence[RankGroup], absent: Sequence[int] = ()) -> Finding:
    """The first two sides are those that disagree. `absent` ranks have not come that far."""
    if mixed := order.unordered_loop(sides):
        mixed.severity = "error"
        return mixed
    alignment = align(sides[0].timeline, sides[1].timeline)
    cause = _HangSearch(alignment, sides).cause()
    culprit = sides[cause.side]
    step = culprit.timeline.step_at(cause.split.start[cause.side] if cause.split else culprit.timeline.end)
    details = [*cause.details, *(side.state() for side in sides)]
    details += [f"{phrases.ranks(absent)} had not got that far"] if absent else []
    return catalogue.finding(
        cause.slug,
        cause.message.replace("{step}", f"at step {step}", 1).replace("{ranks}", str(culprit), 1),
        ranks=culprit.ranks,
        step=step,
        locations=cause.locations or _where_they_wait(sides[:2]),
        details=details,
        tracks=rank_groups.tracks(alignment, cause.split, sides),
    )


def _where_they_wait(sides: Sequence[RankGroup]) -> list[Location]:
    ranks: dict[Place, list[int]] = {}
    for side in sides:
        for place in side.issue.call.stack[:1] if side.issue else ():
            ranks.setdefault(place, []).extend(side.ranks)
    return [Location.at(place, f"where {phrases.ranks(each)} stopped") for place, each in ranks.items()]


class _HangSearch:
    """Tries each explanation, from the most certain to the least."""

    def __init__(self, alignment: Alignment, sides: Sequence[RankGroup]) -> None:
        self._alignment, self._sides = alignment, sides
        self._channels = {side.entry[0] for side in sides[:2] if side.entry}
        gap = blame.first_skew(alignment, blame.collective_tokens(alignment, self._channels))
        self._gap = max(alignment.gap_of(s, sides[s].timeline.end) for s in (0, 1)) if gap is None else gap
        self._split = alignment.splits.get(self._gap)
        self._issues = blame.issues_in(alignment, self._gap, self._channels)
        self._differing = _first_difference(*self._issues)
        self._in_backward = any(each and each.call.origin in ("bucket", "backward") for each in self._differing)

    def cause(self) -> _HangCause:
        if found := self._exception() or self._old_skip() or self._send_cycle():
            return found
        branch, in_callers = self._branch(), self._branch_in_callers()
        if branch:
            return in_callers or branch
        return self._backward() or self._payload() or in_callers or self._unexplained()

    def _branch_in_callers(self) -> _HangCause | None:
        """Only one that both ranks reached, since a rank may have left from a function that this does not see."""
        search = _HangSearch(self._alignment.of_callers(), self._sides)
        split = search._split
        return search._branch() if split and None not in split.arms else None

    def _locate(self, split: BranchSplit, side: int, prefix: str = "") -> Location:
        return split_location(self._alignment, split, self._sides, side, prefix)

    def _exception(self) -> _HangCause | None:
        """Clean-up code with a collective in it would otherwise hide the error for good."""
        errors = [side.timeline.snapshot.handling for side in self._sides[:2]]
        side = int(errors[0] is None)
        if not (error := errors[side]) or errors[1 - side] or not self._sides[side].issue:
            return None
        if self._sides[side].timeline.excerpt.ended:
            return None
        branch = self._branch()
        locations = [Location.at(place, error.summary) for place in error.stack[:1]]
        message = f"{{ranks}} raised an exception {{step}}, and issued a collective while handling it: {error.summary}"
        locations = [*branch.locations[:1], *locations] if branch else locations
        return _HangCause(
            "exception-before-collective", side, message, locations, [error.traceback.rstrip()], self._split
        )

    def _old_skip(self) -> _HangCause | None:
        if not (skip := blame.forgotten_skip(self._alignment)) or self._skipped_backward():
            return None
        marker, side, times = skip
        value = "caught an exception" if self._alignment.sites[marker].kind == "except" else bool(marker & 3)
        note = f"{value} {phrases.count(times, 'time')} more on rank {self._sides[side].timeline.rank}"
        detail = "that was too long ago to be in the trace; it is known from how often each rank took each branch"
        message = "{ranks} skipped collectives earlier in this loop, which shows {step}"
        return _HangCause("split-branch", side, message, [self._alignment.sites.location(marker, note)], [detail])

    def _send_cycle(self) -> _HangCause | None:
        """Stages of a pipeline take different branches on purpose, so there the order of their calls is at fault."""
        first, second = (side.issue for side in self._sides[:2])
        if not (first and second and first.call.channel.pair and second.call.channel.pair) or len(self._channels) < 2:
            return None
        split = self._split
        if split and blame.agreed_before(self._alignment, split) and blame.is_new(self._alignment, split):
            return None
        both = {"send": "send before they receive", "recv": "receive before they send"}[first.call.op]
        what = both if first.call.op == second.call.op else "wait for one another"
        message = f"{phrases.ranks([*self._sides[0].ranks, *self._sides[1].ranks])} {what} {{step}}, so they deadlock"
        callers = [
            Location.at(place, f"called from here on {side}")
            for side, issue in zip(self._sides, (first, second), strict=False)
            for place in issue.call.stack[1:2]
        ]
        return _HangCause("circular-wait", 0, message, [*_where_they_wait(self._sides[:2]), *callers])

    def _branch(self) -> _HangCause | None:
        split = self._split
        if not split or split.site is None:
            return None
        sites, side = self._alignment.sites, odd_side(self._alignment, split, self._sides)
        # A branch inside one rank's backward pass is an effect of what that pass reaches.
        if self._in_backward and None in split.arms and sites[split.site].kind != "except" and self._skipped_backward():
            return None
        locations = [self._locate(split, side)]
        if split.thrown_at is not None:
            locations.append(sites.location(split.thrown_at, "the ranks took different branches here just before"))
        if sites[split.site].kind == "loop":
            message = "{ranks} ran a loop with collectives in it a different number of times {step}"
            return _HangCause("uneven-loop", side, message, locations, split=split)
        message = "{ranks} took a different branch {step}, and no longer issued the same collectives"
        return _HangCause("split-branch", side, message, locations, split=split)

    def _skipped_backward(self) -> blame.SkippedBackward | None:
        unreduced = any((ended := side.timeline.excerpt.ended) and ended.fate == "unreduced" for side in self._sides)
        return blame.skipped_backward(self._alignment, self._gap) if self._in_backward or unreduced else None

    def _backward(self) -> _HangCause | None:
        if not (skipped := self._skipped_backward()):
            return None
        locations = [self._locate(skipped.split, skipped.side)]
        locations += [
            self._locate(rival, skipped.side, "this may be the cause instead: ") for rival in skipped.rivals[:2]
        ]
        culprit = self._sides[skipped.side]
        detail = (
            f"this branch is the only link from {_parts(skipped.lost)} to the loss, so {culprit} never ran its backward"
        )
        message = "{ranks} skipped part of the backward pass {step}"
        return _HangCause("skipped-backward", skipped.side, message, locations, [detail], skipped.split)

    def _payload(self) -> _HangCause | None:
        first, second = self._differing
        if not (first and second and first.call.channel.key == second.call.channel.key and first.index == second.index):
            return None
        if first.call.op != second.call.op and not first.call.channel.pair:
            return None
        if first.call.origin in ("bucket", "backward") and first.call.via != second.call.via:
            return None
        if first.call.stack != second.call.stack and not first.call.channel.pair:
            return None
        fields = {"dtype": "dtype", "reduce": "reduce op", "root": "root"}
        what = next(
            (name for key, name in fields.items() if getattr(first.call, key) != getattr(second.call, key)), "size"
        )
        note = f"{first} on {self._sides[0]}, {second} on {self._sides[1]}"
        places = dict.fromkeys([*first.call.stack[:1], *second.call.stack[:1]])
        locations = [Location.at(place, "" if at else note) for at, place in enumerate(places)]
        locations += [Location.at(place, "called from here") for place in first.call.stack[1:2]]
        if split := blame.guess(self._alignment, self._gap, ""):
            locations.append(self._locate(split, 0, GUESS))
        message = f"{{ranks}} gave {first.call.op} a different {what} than {self._sides[1]} {{step}}"
        return _HangCause("mismatched-payload", 0, message, locations)

    def _unexplained(self) -> _HangCause:
        passes = blame.backward_passes(self._alignment, self._gap) if self._in_backward else None
        reach = [set(graph.targets.values()) for graph, _ in passes or ()]
        skipped = bool(reach) and reach[0] != reach[1]
        split = blame.guess(
            self._alignment, self._gap, "cuts-graph" if skipped or (self._in_backward and not reach) else "sets-flag"
        )
        side = odd_side(self._alignment, split, self._sides) if split else 0
        locations = []
        if split:
            fresh = [code for code in blame.first_hits(self._alignment, split) if code & ~3 != split.site]
            locations = [self._locate(split, side, GUESS)]
            locations += [self._alignment.sites.location(code, "taken here for the first time") for code in fresh[-1:]]
        detail = "these collectives are not inside any branch of your code" + (
            "; the ranks had just taken the branch above differently, which may have set a flag that library code "
            "acted on"
            if split
            else ", so the ranks' data or settings must have made library code take different paths"
        )
        if skipped:
            side = int(not reach[1] - reach[0])
            detail = f"backward did not reach {_parts(sorted(reach[1 - side] - reach[side]))} on {self._sides[side]}"
            return _HangCause(
                "skipped-backward", side, "{ranks} skipped part of the backward pass {step}", locations, [detail], split
            )
        if len(self._channels) > 1 and not split:
            return _HangCause("circular-wait", side, "ranks wait for one another {step}, so they deadlock", [])
        steps = [each.timeline.step_at(each.timeline.end) for each in self._sides[:2]]
        uneven = [
            f"rank {each.timeline.rank} has finished {phrases.count(step, 'step')}"
            for each, step in zip(self._sides, steps, strict=False)
        ]
        details = [detail, " and ".join(uneven)] if steps[0] != steps[1] else [detail]
        return _HangCause(
            "different-collectives",
            side,
            "{ranks} stopped issuing the same collectives {step}",
            locations,
            details,
            split,
        )


def unused_parameters(rank_group: RankGroup) -> Finding:
    """DDP's error where no peer did otherwise: the rank's last backward pass is compared with its previous one."""
    timeline, ended = rank_group.timeline, rank_group.timeline.excerpt.ended
    assert ended
    names = [parameter.name for parameter in ended.unused]
    locations = [*_changed_branch(timeline)]
    locations += [Location.at(each.made, f"`{each.name}` was made here") for each in ended.unused[:1] if each.made]
    step = timeline.step_at(timeline.end)
    return catalogue.finding(
        "unused-parameters",
        f"{phrases.names(names) or 'some parameters'} got no gradient, so DDP could not reduce before step {step}",
        ranks=rank_group.ranks,
        step=step,
        locations=locations or [Location.at(place, "DDP noticed it here") for place in ended.stack[:1]],
        details=[rank_group.state()],
    )


def _changed_branch(timeline: Timeline) -> list[Location]:
    passes = timeline.positions(events.BACKWARD)
    sites = Sites(timeline.excerpt)
    if len(passes) >= 2:
        before = Timeline(timeline.excerpt)
        before.end, timeline.end = passes[-2] + 1, passes[-1] + 1
        # Both passes are entered at the first marker that they share.
        later = timeline.positions(events.MARK, passes[-2])
        earlier = {
            before.codes[at]: at for at in reversed(before.positions(events.MARK, passes[-3] if passes[2:] else 0))
        }
        start = next(((earlier[timeline.codes[at]], at) for at in later if timeline.codes[at] in earlier), None)
        alignment = Alignment(sites, (before, timeline), start) if start else None
        skipped = alignment and blame.skipped_backward(alignment, len(timeline.codes))
        timeline.end = len(timeline.codes)
        if alignment and skipped and skipped.split.site is not None:
            values = [rank_groups.outcome(alignment, skipped.split, side) for side in (0, 1)]
            return [sites.location(skipped.split.site, f"{values[1]} in that step, {values[0]} in the one before")]
    return []


def _first_difference(first: list[IssuedCall], second: list[IssuedCall]) -> tuple[IssuedCall | None, IssuedCall | None]:
    for at in range(max(len(first), len(second))):
        mine, theirs = (issues[at] if at < len(issues) else None for issues in (first, second))
        if not (mine and theirs and mine.word == theirs.word):
            return mine, theirs
    return None, None


def _parts(targets: Sequence[str]) -> str:
    """Parameters by name, or by their modules where they are many; functions only where there is no parameter."""
    names = [name for name in targets if not name.startswith("<")] or [name.strip("<>") for name in targets]
    while len(names) > 4 and any("." in name for name in names):
        names = list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))
    return phrases.names(names)


def without_traces(sides: Sequence[Sequence[int]]) -> Finding:
    """The disagreement is proven, but a side's host did not send its trace."""
    message = f"{phrases.ranks(sides[0])} issued a different collective than {phrases.ranks(sides[1])}"
    detail = "the line is not known, as the trace of one side did not arrive"
    return catalogue.finding("different-collectives", message, ranks=list(sides[0]), details=[detail])
