"""Walks two ranks' markers side by side, and finds the stretches in which they went different ways."""

from bisect import bisect_right
from collections.abc import Container
from dataclasses import dataclass

from instep.guard import events
from instep.guard.analysis.timeline import Sites, Timeline
from instep.guard.events import JOIN, TAKEN, UNTAKEN

_LOOKAHEAD = 2048
_FETCH = 8192  # markers that loading one batch may leave
_OPTIONAL = ("except", "case", "operand", "loop")  # a rank that passes these by may leave no marker of it

Pair = tuple[int, int]


@dataclass(frozen=True)
class BranchSplit:
    gap: int
    site: int | None  # the branch that diverged them; None if library code did
    arms: tuple[int | None, int | None]  # each rank's marker at that site, if it has one
    start: Pair  # positions in the two timelines
    stop: Pair
    thrown_at: int | None = None  # for a handler: the branch at which the ranks had diverged before the exception


class Alignment:
    """Cuts both timelines into the same number of gaps. A gap is a split, or the time between two shared markers."""

    def __init__(
        self,
        sites: Sites,
        timelines: tuple[Timeline, Timeline],
        start: Pair,
        stop: Pair | None = None,
        ignored: Container[int] = (),
    ):
        self.sites, self.timelines, self.start = sites, timelines, start
        self.splits: dict[int, BranchSplit] = {}
        self._stop = stop or (timelines[0].end, timelines[1].end)
        self._bounds: tuple[list[int], list[int]] = [], []
        self._at = [timeline.positions(events.MARK, start[s], self._stop[s]) for s, timeline in enumerate(timelines)]
        seen = {timeline.codes[at] for timeline, marks in zip(timelines, self._at, strict=True) for at in marks}
        muted = {code for code in seen if sites.is_muted(code) or code in ignored}
        self._at = [[at for at in self._at[s] if timelines[s].codes[at] not in muted] for s in (0, 1)]
        self._codes = [[timelines[s].codes[at] for at in self._at[s]] for s in (0, 1)]
        self._issues = [[issue.at for issue in timeline.issues] for timeline in timelines]
        self._levels: dict[int, dict[int, int]] = {}
        self._walk()

    def gap_of(self, side: int, position: int) -> int:
        return bisect_right(self._bounds[side], position)

    def of_callers(self) -> "Alignment":
        """Without the markers of functions that were never running when a collective was issued.

        A dataset's generator runs on from batch to batch, differently on each rank, so its markers may pair wrongly.
        """
        places = {place for line in self.timelines for call in line.excerpt.calls for place in call.stack}
        seen = {code for codes in self._codes for code in codes}
        ignored = {code for code in seen if not self.sites.is_in_function_of(code, places)}
        return Alignment(self.sites, self.timelines, self.start, self._stop, ignored)

    def _position(self, i: int, j: int) -> Pair:
        a, b = self._at
        return a[i] if i < len(a) else self._stop[0], b[j] if j < len(b) else self._stop[1]

    def _cut(self, i: int, j: int) -> None:
        for bounds, position in zip(self._bounds, self._position(i, j), strict=True):
            bounds.append(position)

    def _walk(self) -> None:
        (a, b), i, j = self._codes, 0, 0
        while i < len(a) or j < len(b):
            if i < len(a) and j < len(b) and a[i] == b[j]:
                self._cut(i, j)
                i, j = i + 1, j + 1
            else:
                i, j = self._split(i, j)

    def _split(self, i: int, j: int) -> Pair:
        heads = [codes[at] if at < len(codes) else None for codes, at in zip(self._codes, (i, j), strict=True)]
        site = self._decider(*heads)
        stop = handler = None
        if site is not None and all(head is not None and head & ~3 == site for head in heads):
            self._cut(i, j)
        elif stop := self._after_fetch(i, j):
            site = None
        if site is not None:
            stop, handler = self._rejoin(site, i, j)
        stop = stop or self._resync(i, j)
        thrown_at = site if handler else None
        if handler:
            site, heads = handler[1] & ~3, [handler[1] if side == handler[0] else None for side in (0, 1)]
        first, second = (head if head is not None and head & ~3 == site else None for head in heads)
        gap = len(self._bounds[0])
        self.splits[gap] = BranchSplit(
            gap, site, (first, second), self._position(i, j), self._position(*stop), thrown_at
        )
        return stop

    def _decider(self, first: int | None, second: int | None) -> int | None:
        arms = [code for code in (first, second) if code is not None and code & 3 != JOIN]
        if len(arms) == 2 and arms[0] & ~3 == arms[1] & ~3:
            return arms[0] & ~3
        for kind in _OPTIONAL:
            for code in arms:
                # A `for` statement marks its end too, so a lone marker of one means that only this rank got there.
                if self.sites[code].kind == kind and (kind != "loop" or self.sites[code].hint == "inline"):
                    return code & ~3
        return None

    def _after_fetch(self, i: int, j: int) -> Pair | None:
        """Where one rank's loop has ended, the other runs its dataset's code before it marks the next iteration."""
        at = i, j
        if i == len(self._codes[0]) or j == len(self._codes[1]):
            return None
        ahead = [self._codes[s][at[s] : min(self._before_next_issue(s, at[s] + 1), at[s] + _FETCH)] for s in (0, 1)]
        for side in (0, 1):
            end = next((code for code in ahead[side] if code & 3 != JOIN), None)
            if end is not None and end & 3 == UNTAKEN and self.sites[end].kind == "loop":
                iteration = next((code for code in ahead[1 - side] if code & ~3 == end), None)
                if iteration == end | TAKEN:
                    first, second = (at[s] + ahead[s].index(end if s == side else iteration) for s in (0, 1))
                    return first, second
        return None

    def _ladder(self, site: int) -> dict[int, int]:
        """The markers at which a stretch that began at a site may end, ranked from the innermost outwards."""
        if site not in self._levels:
            self._levels[site] = levels = {site | JOIN: 0}
            for depth, outer in enumerate(self.sites.lineage(site)):
                if depth and self.sites[outer].kind in ("if", "loop"):
                    levels[outer | TAKEN] = levels[outer | UNTAKEN] = 2 * depth - 1
                levels[outer | JOIN] = 2 * depth
        return self._levels[site]

    def _rejoin(self, site: int, i: int, j: int) -> tuple[Pair | None, tuple[int, int] | None]:
        """Advance both to the innermost marker around the site that both reach; and the handler that one fell into."""
        if self.sites[site].kind == "tensor":
            return None, None
        levels, handler = self._ladder(site), None
        at, level, want = [i, j], [-1, -1], 0
        while min(level) < want:
            side = level.index(min(level))
            at[side], code = self._climb(side, at[side], levels, want)
            if code is None:
                return (len(self._codes[0]), len(self._codes[1])), handler
            if code in levels:
                level[side] = want = levels[code]
            else:  # an exception has carried this rank out to a handler
                levels, handler = self._ladder(code & ~3), (side, code)
                at[side] += 1
                level, want = [-1, -1], 0
        return (None if at == [i, j] else (at[0], at[1])), None if handler and handler[1] & ~3 == site else handler

    def _climb(self, side: int, start: int, levels: dict[int, int], want: int) -> tuple[int, int | None]:
        codes, entered = self._codes[side], set()
        for at in range(start, len(codes)):
            code = codes[at]
            if levels.get(code, -1) >= want:
                return at, code
            kind = self.sites[code].kind
            if kind == "try":
                entered.add(code & ~3)
            elif kind == "except" and code & ~3 | JOIN not in levels and entered.isdisjoint(self.sites.lineage(code)):
                return at, code
        return len(codes), None

    def _resync(self, i: int, j: int) -> Pair:
        """The nearest marker that both reach; before either's next collective if there is one."""
        ends = len(self._codes[0]), len(self._codes[1])
        soon = self._before_next_issue(0, i), self._before_next_issue(1, j)
        # Both may have issued one since their last marker, and one then runs its dataset's code before it goes on.
        later = self._before_next_issue(0, min(i + 1, ends[0])), self._before_next_issue(1, min(j + 1, ends[1]))
        return self._nearest(i, j, soon) or self._nearest(i, j, later) or self._nearest(i, j, ends) or ends

    def _before_next_issue(self, side: int, index: int) -> int:
        marks, issues = self._at[side], self._issues[side]
        following = bisect_right(issues, marks[index - 1] if index else self.start[side])
        return bisect_right(marks, issues[following]) if following < len(issues) else len(marks)

    def _nearest(self, i: int, j: int, ends: Pair) -> Pair | None:
        (a, b), seen_a, seen_b = self._codes, dict[int, int](), dict[int, int]()
        for ahead in range(min(max(ends[0] - i, ends[1] - j), _LOOKAHEAD)):
            if i + ahead < ends[0]:
                seen_a.setdefault(a[i + ahead], i + ahead)
                if a[i + ahead] in seen_b:
                    return i + ahead, seen_b[a[i + ahead]]
            if j + ahead < ends[1]:
                seen_b.setdefault(b[j + ahead], j + ahead)
                if b[j + ahead] in seen_a:
                    return seen_a[b[j + ahead]], j + ahead
        return None


def align(first: Timeline, second: Timeline) -> Alignment:
    """From the start if both still have it, and otherwise from the oldest collective that both have."""
    start = (0, 0)
    if not (first.excerpt.from_start and second.excerpt.from_start):
        theirs = {(issue.call.channel.key, issue.index): issue.at for issue in second.issues}
        shared = ((issue.at, theirs.get((issue.call.channel.key, issue.index))) for issue in first.issues)
        start = next(((mine, other) for mine, other in shared if other is not None), (first.end, second.end))
    return Alignment(Sites(first.excerpt, second.excerpt), (first, second), start)
