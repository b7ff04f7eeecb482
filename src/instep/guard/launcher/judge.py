"""Decides, for one job, when there is something to look into and what to do about it.

It does no input or output, and so is the same on one host, on many, and under simulation. Each inquiry is a
generator that yields None to wait for a tick, or an Ask to be sent the dossiers that came in time.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import msgspec

from instep.guard.analysis import confirmation, deadlock, drift, hang, order, waiting
from instep.guard.analysis.ledger import Book, Doubt, Ledger
from instep.guard.analysis.parties import Party
from instep.guard.analysis.replicas import Parting, Replicas
from instep.guard.analysis.timeline import Timeline
from instep.guard.events import Fate
from instep.guard.launcher.relay import interval
from instep.guard.messages import Ask, Dossier, Downward, Notice, Progress, Release, Standing, Upward, Verdict
from instep.report import Finding, phrases

Dossiers = dict[int, Dossier]
Inquiry = Generator[Ask | None, Any, Any]

_MOST_ASKED = 16
_ANSWER_SECONDS = 15.0  # a watcher that is alive always answers, and one that is lost is not waited for
_RETRY_SECONDS = 1.0
_SHORTEST_TIMEOUT = 1.0  # seconds; nobody gives a process group less
_PATIENCE = 2000  # samples for which replicas may differ on purpose before they are averaged
_BROKEN: tuple[Fate, ...] = "raised", "vanished"


class Judge:
    def __init__(
        self,
        world: int,
        explain_after: float = 60.0,
        stop_on_drift: bool = False,
        accept: Callable[[Finding], bool] = lambda finding: False,
    ) -> None:
        self.world, self.ledger, self.replicas = world, Ledger(), Replicas()
        self.fates: dict[int, Fate] = {}
        self.exited: set[int] = set()
        self.lost: dict[int, str] = {}  # ranks whose watcher is silent, and its host
        self.failure = ""
        self.settled = False  # there is nothing more to prove of this job
        self._explain_after, self._stop_on_drift, self._accept = explain_after, stop_on_drift, accept
        self._settle = 0.05 + 3 * interval(world)  # for ranks whose news is only a moment behind
        self._standings: dict[int, Standing] = {}
        self._stood_since: dict[int, float] = {}
        self._now = self._next_proof = self._next_look = 0.0
        self.closing = self._news = self._mourned = False
        self._told_of = 0.0  # the longest wait that has been explained
        self._examined: dict[int, drift.Drift | None] = {}
        self._separate: set[int] = set()  # cohorts that were never meant to be equal, or of which that is not known
        self._unexplained = self._unordered = self._first_failure = ""
        self._announced: set[tuple[object, ...]] = set()
        self._inquiry: Inquiry | None = None
        self._ask: tuple[Ask, float, Dossiers] | None = None
        self._asks = 0
        self._outbox: list[Downward] = []

    @property
    def busy(self) -> bool:
        return self._inquiry is not None

    def receive(self, message: Upward, now: float) -> None:
        if isinstance(message, Progress):
            self._take(message, now)
        elif self._ask and message.ask == self._ask[0].number:
            self._ask[2][message.rank] = message

    def close(self) -> None:
        """No more is to come, so that waiting for it would be in vain."""
        self.closing, self._next_proof = True, 0.0

    def tick(self, now: float) -> list[Downward]:
        self._now = now
        while not self.settled and self._step():
            pass
        if self.settled:
            self._inquiry = None
        outbox, self._outbox = self._outbox, []
        return outbox

    def _take(self, progress: Progress, now: float) -> None:
        rank = progress.rank
        self._news |= progress.standing is not None or self.fates.get(rank) != progress.fate
        self.fates[rank] = progress.fate
        self.exited.update([rank] if progress.exited else [])
        self.ledger.unchecked.update({each.family: each.reason for each in progress.unchecked})
        for channel in progress.channels:
            self.ledger.open(channel)
        for key, run in progress.runs.items():
            self.ledger.add(rank, key, run)
        for cohort, samples in progress.samples.items():
            self.replicas.add(rank, cohort, samples)
        if progress.moved:
            self._standings.pop(rank, None)
            self._stood_since[rank] = now
        if progress.standing and progress.standing.moves:
            self._standings[rank] = progress.standing
            self._stood_since.setdefault(rank, now)
        if progress.failure and not self.failure:
            self.failure, self.settled = progress.failure, True
            self._outbox += [Notice(f"the guard is off and the job goes on: {progress.failure}"), Release()]

    def _step(self) -> bool:
        """Take the inquiry one step further, and say whether another can follow at once."""
        answer = None
        if self._ask:
            ask, deadline, answer = self._ask
            if self._now < deadline and any(rank not in answer and rank not in self.lost for rank in ask.ranks):
                return False
        self._ask, self._inquiry = None, self._inquiry or self._next_inquiry()
        if not self._inquiry:
            return False
        try:
            asked = self._inquiry.send(answer)
        except StopIteration:
            self._inquiry = None
            return True
        if asked:
            self._ask = asked, self._now + _ANSWER_SECONDS, {}
            self._outbox.append(asked)
        return False

    def _next_inquiry(self) -> Inquiry | None:
        if book := next(self.ledger.disputes(), None):
            return self._mismatch(book)
        if self.ledger.doubts:
            return self._doubt(self.ledger.doubts.pop(0))
        if parted := next((each for each in self.replicas.partings if each not in self._examined), None):
            return self._drift(parted, self.replicas.partings[parted])
        self._release_held_drift()
        fates = set(self.fates.values())
        if not self._mourned and fates.intersection(_BROKEN):
            return self._mourn()
        if self._news and self._now >= self._next_proof and not self._mourned:
            self._news = False
            return self._deadlock("unreduced" in fates)
        if self._now >= self._next_look:
            self._next_look = self._now + min(_RETRY_SECONDS, self._explain_after / 2)
            return self._long_wait()
        return None

    # What inquiries share

    def _until(self, done: Callable[[], bool], seconds: float) -> Inquiry:
        deadline = self._now + seconds
        while not done() and self._now < deadline and not self.closing:
            yield None

    def _fetch(self, sides: Sequence[Sequence[int]], **about: Any) -> Inquiry:
        """Dossiers of the first rank of each side, and of as many others as is cheap."""
        firsts, rest = [side[0] for side in sides], [rank for side in sides for rank in side[1:_MOST_ASKED]]
        self._asks += 1
        ranks = [rank for rank in dict.fromkeys([*firsts, *rest]) if rank in self.fates][:_MOST_ASKED]
        return (yield Ask(self._asks, ranks, **about))

    def _announce(self, finding: Finding, ends_job: bool, stuck: Iterable[int] = ()) -> None:
        ends_job &= not self._accept(finding) and finding.severity == "error"
        self._outbox.append(Verdict(msgspec.json.encode(finding), ends_job, list(stuck)))
        self.settled |= ends_job

    def _conclude(self, finding: Finding, stuck: Iterable[int]) -> None:
        """Whether or not the user accepts it, nothing that follows a hang can be trusted."""
        self._announce(finding, True, stuck)
        self.settled = True

    # Inquiries

    def _mismatch(self, book: Book) -> Inquiry:
        members = book.channel.members
        yield from self._until(lambda: sum(map(len, book.sides())) == len(members), self._settle)
        sides, entry = book.sides(), (book.channel.key, book.first_dispute)
        dossiers = yield from self._fetch(sides := [sides[0], sides[-1], *sides[1:-1][:2]], entry=entry)
        arrived = {rank for side in book.sides() for rank in side}
        absent = [rank for rank in members if rank not in arrived]
        found = _parties(dossiers, [(side, entry) for side in sides])
        self._conclude(hang.explain(found, absent) if found else hang.without_traces(sides), arrived)

    def _doubt(self, doubt: Doubt) -> Inquiry:
        def is_past() -> bool:
            return all(self.ledger.has_issued(rank, doubt.channel, doubt.index + 1) for rank in doubt.ranks)

        yield from self._until(is_past, _RETRY_SECONDS)
        yield from self._until(lambda: False, self._settle / 2)
        sides, entry = [[rank] for rank in sorted(doubt.ranks)], (doubt.channel, doubt.index)
        found = _parties((yield from self._fetch(sides, entry=entry)), [(side, entry) for side in sides])
        if not found:
            self._unordered = "ranks made the same calls from different lines, and their traces did not arrive in time"
        elif (finding := order.examine(found)) and (finding.slug, *finding.locations[:1]) not in self._announced:
            self._announced.add((finding.slug, *finding.locations[:1]))
            self._announce(finding, ends_job=False)  # values were mixed up, but the job can go on

    def _drift(self, cohort: int, parting: Parting) -> Inquiry:
        yield from self._until(lambda: sum(map(len, parting.sides())) == self.world, self._settle)
        sides = [parting.sides()[0], parting.sides()[-1]]
        dossiers = yield from self._fetch(sides, sample=parting.key)
        found, self._examined[cohort] = _parties(dossiers, [(side, None) for side in sides]), None
        try:
            self._examined[cohort] = (
                drift.explain(parting.key, found)
                if found
                else drift.without_samples(parting.key, sides, dossiers.values())
            )
        except drift.Unexplained:
            self._unexplained = (
                f"{phrases.ranks(sides[0])} and {phrases.ranks(sides[1])} were seen to differ, but the traces that "
                "would tell whether they are meant to did not arrive in time"
            )
        if not self._examined[cohort] and not parting.is_final:
            self._separate.add(cohort)

    def _release_held_drift(self) -> None:
        for cohort, held in self._examined.items():
            parting = self.replicas.partings[cohort]
            if held and not (held.doubtful and parting.since < _PATIENCE and not self.closing):
                self._examined[cohort] = None
                if not (held.doubtful and parting.healed):
                    self._announce(held.finding, self._stop_on_drift)

    def _deadlock(self, unreduced: bool) -> Inquiry:
        if unreduced:
            yield from self._until(lambda: len({*self._standings, *self._left()}) == self.world, _RETRY_SECONDS)
        # A proof takes time in proportion to the moves, and healthy ranks stand still all the time.
        self._next_proof = self._now + 1e-5 * sum(len(standing.moves) for standing in self._standings.values())
        waits = deadlock.prove(self.ledger, self._standings, self._left(), deadlock.EVERYTHING)
        if waits:
            yield from self._verify(waits)
        elif unreduced:
            ranks = sorted(rank for rank, fate in self.fates.items() if fate == "unreduced")
            if found := _parties((yield from self._fetch([ranks[:1]])), [(ranks, None)]):
                self._conclude(hang.unused_parameters(found[0]), ranks)

    def _left(self) -> set[int]:
        return {rank for rank, fate in self.fates.items() if fate in ("left", "unreduced")}

    def _verify(self, waits: deadlock.Waits, may_revise: bool = True) -> Inquiry:
        """A look at the ranks themselves must bear out what their records imply."""
        sides = _sides_of(waits, self._left())
        dossiers = yield from self._fetch([ranks for ranks, _ in sides])
        confirmed = confirmation.confirm(self.ledger, self._standings, self._left(), waits, dossiers)
        if confirmed and all(
            ranks[0] in confirmed and _entry(confirmed, ranks[0]) == entry for ranks, entry in sides[:2] if entry
        ):
            found = _parties(dossiers, sides)
            if found:
                return self._conclude(hang.explain(found), confirmed)
        elif confirmed and may_revise:
            return (yield from self._verify(confirmed, may_revise=False))
        self._news, self._next_proof = not self.closing, self._now + _RETRY_SECONDS

    def _mourn(self) -> Inquiry:
        """A rank has failed by itself. Its launcher deals with that; peers that miss it are told why."""
        self._mourned = True
        rank = next(rank for rank, fate in self.fates.items() if fate in _BROKEN)
        waits = deadlock.unanswered(self.ledger, self._standings)
        # A rank that ran ahead of a slow peer has not stood still for long. One that a timeout ended has.
        waited = {each: self._now - self._stood_since[each] for each in waits if self.fates[each] in _BROKEN}
        if victims := [each for each, seconds in waited.items() if seconds > _SHORTEST_TIMEOUT]:
            rank, awaited = victims[0], waiting.root_of(waits, victims[0])
            self._first_failure = f"rank {rank} was ended while it waited for rank {awaited}"
            dossiers = yield from self._fetch([[rank], [awaited]], brief=True)
            text = waiting.after_timeout(rank, awaited, waits, dossiers, self._why_silent(awaited), waited[rank])
            self._outbox += [Notice(text), Release()]
            return
        self._first_failure = f"rank {rank} failed before the job had finished"

        def is_missed() -> bool:
            waiters = deadlock.unanswered(self.ledger, self._standings).values()
            return "bereft" in self.fates.values() or any(rank in lacking for _, lacking in waiters)

        yield from self._until(is_missed, 2 * _RETRY_SECONDS)
        yield from self._until(lambda: rank in self.exited, _RETRY_SECONDS)
        if is_missed():
            dossiers = yield from self._fetch([[rank]], brief=True)
            if rank in dossiers:
                text = (
                    f"rank {rank} failed first; the other ranks only lost it. It {waiting.whereabouts(dossiers[rank])}"
                )
                self._outbox.append(Notice(text))
        self._outbox.append(Release())

    def _long_wait(self) -> Inquiry:
        due = max(self._explain_after, 2 * self._told_of)
        longest = self._now - min((self._stood_since[rank] for rank in self._standings), default=self._now)
        self._told_of = self._told_of if longest >= self._told_of else 0.0
        if longest < due or self.closing or not (waits := deadlock.unanswered(self.ledger, self._standings)):
            return
        self._told_of = longest
        ranks = waiting.worth_asking(waits)
        dossiers = yield from self._fetch([[rank] for rank in ranks], brief=True)
        silent = {rank: self._why_silent(rank) for rank in ranks}
        self._outbox.append(Notice(waiting.notice(waits, dossiers, silent, longest)))

    def _why_silent(self, rank: int) -> str:
        if rank in self.lost:
            return f"is on {self.lost[rank]}, which is lost"
        return "did not answer" if rank in self.fates else "has not joined the job, or is not watched"

    def gaps(self) -> dict[str, str]:
        """By kind, why it has not been checked in full."""
        unseen = [rank for rank in range(self.world) if rank not in self.fates or rank in self.lost]
        broken = [rank for rank, fate in self.fates.items() if fate in _BROKEN]
        whole = ""
        if self.failure:
            whole = f"the guard failed: {self.failure}"
        elif unseen:
            whole = f"{phrases.ranks(unseen)} could not be watched"
        elif broken:
            whole = self._first_failure or f"{phrases.ranks(broken[:1])} failed before the job had finished"
        partly = "; ".join(f"instep cannot count the calls of {reason}" for reason in {*self.ledger.unchecked.values()})
        no_calls = "" if self.ledger.compared else "the ranks issued no collectives to compare"
        no_steps = (
            ""
            if self.replicas.compared(self._separate)
            else "no optimizer stepped on parameters that several ranks share"
        )
        reasons = {
            "hang": whole or partly or self._unordered or no_calls,
            "drift": whole or self._unexplained or no_steps,
        }
        return {kind: reason for kind, reason in reasons.items() if reason}

    def examined(self) -> dict[str, str]:
        """By kind, how much was compared."""
        ranks, samples = phrases.count(self.world, "rank"), self.replicas.compared(self._separate)
        final = ", the last of them complete" if self.replicas.ended_equal else ""
        return {
            "hang": f"{ranks}, {phrases.count(self.ledger.compared, 'collective')}",
            "drift": f"{ranks}, {phrases.count(samples, 'sample')} of the weights{final}",
        }


Side = tuple[list[int], tuple[int, int] | None]


def _parties(dossiers: Dossiers, sides: Sequence[Side]) -> list[Party] | None:
    """None if one of the first two sides cannot be heard."""
    heard = [[Timeline(dossiers[rank]) for rank in ranks[:_MOST_ASKED] if rank in dossiers] for ranks, _ in sides]
    found = [Party(sorted(ranks), lines, entry) for (ranks, entry), lines in zip(sides, heard, strict=True) if lines]
    return found if all(heard[:2]) else None


def _entry(waits: deadlock.Waits, rank: int) -> tuple[int, int]:
    return waits[rank][0].channel, waits[rank][0].index


def _sides_of(waits: deadlock.Waits, left: set[int]) -> list[Side]:
    """First the two at the root of the wait: a rank that has left or is in a cycle, and one that waits for it."""
    waiter, seen = min(waits), set()
    while (lacked := waits[waiter][1][0]) in waits and lacked not in seen and lacked not in left:
        seen.add(waiter)
        waiter = lacked
    sides: list[Side] = [(ranks, entry) for ranks, entry, _ in waiting.groups(waits)]
    sides += [([rank for rank in waits[waiter][1] if rank in left], None)] if lacked in left else []
    first, second = (next(side for side in reversed(sides) if rank in side[0]) for rank in (lacked, waiter))
    rest = [side for side in sides if side is not first and side is not second][:2]
    return [
        (sorted(side[0], key=lambda rank: rank not in (lacked, waiter)), side[1]) for side in (first, second, *rest)
    ]
