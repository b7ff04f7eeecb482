"""Decides, for one job, when there is something to look into and what to do about it.

It does no input or output, and so is the same on one host, on many, and under simulation. Each analysis is a
generator that yields None to wait for a tick, or an TraceRequest to be sent the trace excerpts that came in time.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import msgspec

from instep.guard.analysis import confirmation, deadlock, disagreement, drift, hang, order, waiting
from instep.guard.analysis.call_log import CallLog, CallSiteMismatch, ChannelLog
from instep.guard.analysis.copies import CopyComparison
from instep.guard.analysis.replicas import ReplicaComparison, ReplicaDivergence
from instep.guard.events import Fate
from instep.guard.launcher.relay import interval
from instep.guard.messages import (
    Downward,
    FindingMessage,
    Notice,
    PendingCalls,
    RankProgress,
    Release,
    TraceExcerpt,
    TraceRequest,
    Upward,
)
from instep.report import Finding, phrases

Excerpts = dict[int, TraceExcerpt]
Analysis = Generator[TraceRequest | None, Any, Any]

_ANSWER_SECONDS = 15.0  # a watcher that is alive always answers, and one that is lost is not waited for
_RETRY_SECONDS = 1.0
_SHORTEST_TIMEOUT = 1.0  # seconds; nobody gives a process group less
_MOST_UNAVERAGED_SAMPLES = 2000  # samples for which replicas may differ on purpose before they are averaged
_BROKEN: tuple[Fate, ...] = "raised", "vanished"


class JobJudge:
    def __init__(
        self,
        world: int,
        explain_after: float = 60.0,
        stop_on_drift: bool = False,
        accept: Callable[[Finding], bool] = lambda finding: False,
    ) -> None:
        self.world, self.call_log, self.replicas = world, CallLog(), ReplicaComparison()
        self.copies = CopyComparison(world)
        self.fates: dict[int, Fate] = {}
        self.exited: set[int] = set()
        self.lost: dict[int, str] = {}  # ranks whose watcher is silent, and its host
        self.failure = ""
        self.settled = False  # there is nothing more to prove of this job
        self._explain_after, self._stop_on_drift, self._accept = explain_after, stop_on_drift, accept
        self._settle = 0.05 + 3 * interval(world)  # for ranks whose news is only a moment behind
        self._pending_calls: dict[int, PendingCalls] = {}
        self._pending_since: dict[int, float] = {}
        self._now = self._next_proof = self._next_look = 0.0
        self.closing = self._news = self._failure_reported = False
        self._told_of = 0.0  # the longest wait that has been explained
        self._examined: dict[int, drift.Drift | None] = {}
        self._separate: set[int] = (
            set()
        )  # replica sets that were never meant to be equal, or of which that is not known
        self._unexplained = self._unordered = self._first_failure = ""
        self._announced: set[tuple[object, ...]] = set()
        self._analysis: Analysis | None = None
        self._ask: tuple[TraceRequest, float, Excerpts] | None = None
        self._asks = 0
        self._outbox: list[Downward] = []

    @property
    def busy(self) -> bool:
        return self._analysis is not None

    def receive(self, message: Upward, now: float) -> None:
        if isinstance(message, RankProgress):
            self._take(message, now)
        elif self._ask and message.ask == self._ask[0].number:
            self._ask[2][message.rank] = message

    def close(self) -> None:
        """No more is to come, so that waiting for it would be in vain."""
        self.closing, self._next_proof = True, 0.0

    def tick(self, now: float) -> list[Downward]:
        self._now = now
        self.replicas.divergences |= self.copies.compare(self.closing)
        while not self.settled and self._step():
            pass
        if self.settled:
            self._analysis = None
        outbox, self._outbox = self._outbox, []
        return outbox

    def _take(self, progress: RankProgress, now: float) -> None:
        rank = progress.rank
        self._news |= progress.pending is not None or self.fates.get(rank) != progress.fate
        self.fates[rank] = progress.fate
        self.exited.update([rank] if progress.exited else [])
        self.call_log.unchecked.update({each.family: each.reason for each in progress.unchecked})
        for channel in progress.channels:
            self.call_log.open(channel)
        for key, run in progress.runs.items():
            self.call_log.add(rank, key, run)
        for replica_set, samples in progress.samples.items():
            self.replicas.add(rank, replica_set, samples)
        for layout in progress.layouts:
            self.copies.describe(rank, layout)
        for replica_set, rows in progress.rows.items():
            self.copies.add(rank, replica_set, rows)
        if progress.moved:
            self._pending_calls.pop(rank, None)
            self._pending_since[rank] = now
        if progress.pending and progress.pending.moves:
            self._pending_calls[rank] = progress.pending
            self._pending_since.setdefault(rank, now)
        if progress.failure and not self.failure:
            self.failure, self.settled = progress.failure, True
            self._outbox += [Notice(f"the guard is off and the job goes on: {progress.failure}"), Release()]

    def _step(self) -> bool:
        """Take the analysis one step further, and say whether another can follow at once."""
        answer = None
        if self._ask:
            ask, deadline, answer = self._ask
            if self._now < deadline and any(rank not in answer and rank not in self.lost for rank in ask.ranks):
                return False
        self._ask, self._analysis = None, self._analysis or self._next_analysis()
        if not self._analysis:
            return False
        try:
            asked = self._analysis.send(answer)
        except StopIteration:
            self._analysis = None
            return True
        if asked:
            self._ask = asked, self._now + _ANSWER_SECONDS, {}
            self._outbox.append(asked)
        return False

    def _next_analysis(self) -> Analysis | None:
        if log := next(self.call_log.with_mismatches(), None):
            return self._mismatch(log)
        if self.call_log.site_mismatches:
            return self._examine_order(self.call_log.site_mismatches.pop(0))
        if diverged := next((each for each in self.replicas.divergences if each not in self._examined), None):
            return self._drift(diverged, self.replicas.divergences[diverged])
        self._release_held_drift()
        while self.copies.tied:
            self._announce(drift.of_tied_weights(*self.copies.tied.pop()), self._stop_on_drift)
        fates = set(self.fates.values())
        if not self._failure_reported and fates.intersection(_BROKEN):
            return self._report_first_failure()
        if self._news and self._now >= self._next_proof and not self._failure_reported:
            self._news = False
            return self._deadlock("unreduced" in fates)
        if self._now >= self._next_look:
            self._next_look = self._now + min(_RETRY_SECONDS, self._explain_after / 2)
            return self._long_wait()
        return None

    # What analyses share

    def _until(self, done: Callable[[], bool], seconds: float) -> Analysis:
        deadline = self._now + seconds
        while not done() and self._now < deadline and not self.closing:
            yield None

    def _fetch(self, sides: Sequence[Sequence[int]], **about: Any) -> Analysis:
        """Trace excerpts of the first rank of each side, and of as many others as is cheap."""
        firsts, rest = (
            [side[0] for side in sides],
            [rank for side in sides for rank in side[1 : disagreement.MOST_TRACES]],
        )
        self._asks += 1
        ranks = [rank for rank in dict.fromkeys([*firsts, *rest]) if rank in self.fates][: disagreement.MOST_TRACES]
        return (yield TraceRequest(self._asks, ranks, **about))

    def _announce(self, finding: Finding, ends_job: bool, stuck: Iterable[int] = ()) -> None:
        ends_job &= not self._accept(finding) and finding.severity == "error"
        self._outbox.append(FindingMessage(msgspec.json.encode(finding), ends_job, list(stuck)))
        self.settled |= ends_job

    def _conclude(self, finding: Finding, stuck: Iterable[int]) -> None:
        """Whether or not the user accepts it, nothing that follows a hang can be trusted."""
        self._announce(finding, True, stuck)
        self.settled = True

    # Analyses

    def _mismatch(self, log: ChannelLog) -> Analysis:
        members = log.channel.members
        yield from self._until(lambda: sum(map(len, log.sides())) == len(members), self._settle)
        sides, entry = log.sides(), (log.channel.key, log.first_mismatch)
        excerpts = yield from self._fetch(sides := [sides[0], sides[-1], *sides[1:-1][:2]], entry=entry)
        arrived = {rank for side in log.sides() for rank in side}
        absent = [rank for rank in members if rank not in arrived]
        found = disagreement.with_traces(excerpts, [(side, entry) for side in sides])
        self._conclude(hang.explain(found, absent) if found else hang.without_traces(sides), arrived)

    def _examine_order(self, site_mismatch: CallSiteMismatch) -> Analysis:
        def is_past() -> bool:
            return all(
                self.call_log.has_issued(rank, site_mismatch.channel, site_mismatch.index + 1)
                for rank in site_mismatch.ranks
            )

        yield from self._until(is_past, _RETRY_SECONDS)
        yield from self._until(lambda: False, self._settle / 2)
        sides, entry = [[rank] for rank in sorted(site_mismatch.ranks)], (site_mismatch.channel, site_mismatch.index)
        found = disagreement.with_traces(
            (yield from self._fetch(sides, entry=entry)), [(side, entry) for side in sides]
        )
        if not found:
            self._unordered = "ranks made the same calls from different lines, and their traces did not arrive in time"
        elif (finding := order.examine(found)) and (finding.slug, *finding.locations[:1]) not in self._announced:
            self._announced.add((finding.slug, *finding.locations[:1]))
            self._announce(finding, ends_job=False)  # values were mixed up, but the job can go on

    def _drift(self, replica_set: int, divergence: ReplicaDivergence) -> Analysis:
        yield from self._until(lambda: sum(map(len, divergence.sides())) == self.world, self._settle)
        sides = [divergence.sides()[0], divergence.sides()[-1]]
        excerpts = yield from self._fetch(sides, sample=divergence.key)
        found, self._examined[replica_set] = disagreement.with_traces(excerpts, [(side, None) for side in sides]), None
        try:
            self._examined[replica_set] = (
                drift.explain(divergence.key, found, divergence.copies)
                if found
                else drift.without_samples(divergence.key, sides, excerpts.values())
            )
        except drift.Unexplained:
            self._unexplained = (
                f"{phrases.ranks(sides[0])} and {phrases.ranks(sides[1])} were seen to differ, but the traces that "
                "would tell whether they are meant to did not arrive in time"
            )
        if not self._examined[replica_set] and not divergence.is_final:
            self._separate.add(replica_set)

    def _release_held_drift(self) -> None:
        for replica_set, held in self._examined.items():
            divergence = self.replicas.divergences[replica_set]
            if held and not (held.doubtful and divergence.since < _MOST_UNAVERAGED_SAMPLES and not self.closing):
                self._examined[replica_set] = None
                if not self._are_copies(replica_set, divergence):
                    self._separate.add(replica_set)
                elif not (held.doubtful and divergence.agreed_again) and self._is_new_cause(held.finding):
                    self._announce(held.finding, self._stop_on_drift)

    def _is_new_cause(self, finding: Finding) -> bool:
        """The copies that DTensors declare are in another set than the rest, and one fault may make both diverge."""
        cause = finding.slug, finding.step
        is_known = finding.slug == "unreduced-gradient" and cause in self._announced
        self._announced.add(cause)
        return not is_known

    def _are_copies(self, replica_set: int, divergence: ReplicaDivergence) -> bool:
        """Buffers that nothing declares are copies only on ranks that have kept equal parameters."""
        if not (parameters := self.copies.layouts.buffers.get(replica_set)):
            return True
        if (diverged := self.replicas.divergences.get(parameters)) and not diverged.is_final:
            return False
        first, *others = divergence.sides()
        pairs = ((first[0], rank) for side in others for rank in side)
        return parameters not in self.copies or any(self.copies.are_replicas(parameters, *pair) for pair in pairs)

    def _deadlock(self, unreduced: bool) -> Analysis:
        if unreduced:
            yield from self._until(lambda: len({*self._pending_calls, *self._left()}) == self.world, _RETRY_SECONDS)
        # A proof takes time in proportion to the moves, and healthy ranks stand still all the time.
        self._next_proof = self._now + 1e-5 * sum(len(pending.moves) for pending in self._pending_calls.values())
        waits = deadlock.prove(self.call_log, self._pending_calls, self._left(), deadlock.EVERYTHING)
        if waits:
            yield from self._verify(waits)
        elif unreduced:
            ranks = sorted(rank for rank, fate in self.fates.items() if fate == "unreduced")
            if found := disagreement.with_traces((yield from self._fetch([ranks[:1]])), [(ranks, None)]):
                self._conclude(hang.unused_parameters(found[0]), ranks)

    def _left(self) -> set[int]:
        return {rank for rank, fate in self.fates.items() if fate in ("left", "unreduced")}

    def _verify(self, waits: deadlock.Waits, may_revise: bool = True) -> Analysis:
        """A look at the ranks themselves must bear out what their records imply."""
        sides = disagreement.of_deadlock(waits, self._left())
        excerpts = yield from self._fetch([ranks for ranks, _ in sides])
        confirmed = confirmation.confirm(self.call_log, self._pending_calls, self._left(), waits, excerpts)
        if confirmed and all(
            ranks[0] in confirmed and disagreement.entry_of(confirmed, ranks[0]) == entry
            for ranks, entry in sides[:2]
            if entry
        ):
            found = disagreement.with_traces(excerpts, sides)
            if found:
                return self._conclude(hang.explain(found), confirmed)
        elif confirmed and may_revise:
            return (yield from self._verify(confirmed, may_revise=False))
        self._news, self._next_proof = not self.closing, self._now + _RETRY_SECONDS

    def _report_first_failure(self) -> Analysis:
        """A rank has failed by itself. Its launcher deals with that; peers that miss it are told why."""
        self._failure_reported = True
        rank = next(rank for rank, fate in self.fates.items() if fate in _BROKEN)
        waits = deadlock.unanswered(self.call_log, self._pending_calls)
        # A rank that ran ahead of a slow peer has not stood still for long. One that a timeout ended has.
        waited = {each: self._now - self._pending_since[each] for each in waits if self.fates[each] in _BROKEN}
        if victims := [each for each, seconds in waited.items() if seconds > _SHORTEST_TIMEOUT]:
            rank, awaited = victims[0], waiting.root_of(waits, victims[0])
            self._first_failure = f"rank {rank} was ended while it waited for rank {awaited}"
            excerpts = yield from self._fetch([[rank], [awaited]], brief=True)
            text = waiting.after_timeout(rank, awaited, waits, excerpts, self._why_silent(awaited), waited[rank])
            self._outbox += [Notice(text), Release()]
            return
        self._first_failure = f"rank {rank} failed before the job had finished"

        def is_missed() -> bool:
            waiters = deadlock.unanswered(self.call_log, self._pending_calls).values()
            return "lost_peer" in self.fates.values() or any(rank in lacking for _, lacking in waiters)

        yield from self._until(is_missed, 2 * _RETRY_SECONDS)
        yield from self._until(lambda: rank in self.exited, _RETRY_SECONDS)
        if is_missed():
            excerpts = yield from self._fetch([[rank]], brief=True)
            if rank in excerpts:
                text = (
                    f"rank {rank} failed first; the other ranks only lost their connection to it. It "
                    f"{waiting.whereabouts(excerpts[rank])}"
                )
                self._outbox.append(Notice(text))
        self._outbox.append(Release())

    def _long_wait(self) -> Analysis:
        due = max(self._explain_after, 2 * self._told_of)
        longest = self._now - min((self._pending_since[rank] for rank in self._pending_calls), default=self._now)
        self._told_of = self._told_of if longest >= self._told_of else 0.0
        if longest < due or self.closing or not (waits := deadlock.unanswered(self.call_log, self._pending_calls)):
            return
        self._told_of = longest
        ranks = waiting.worth_asking(waits)
        excerpts = yield from self._fetch([[rank] for rank in ranks], brief=True)
        silent = {rank: self._why_silent(rank) for rank in ranks}
        self._outbox.append(Notice(waiting.notice(waits, excerpts, silent, longest)))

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
        partly = "; ".join(
            f"instep cannot count the calls of {reason}" for reason in {*self.call_log.unchecked.values()}
        )
        no_calls = "" if self.call_log.compared else "the ranks issued no collectives to compare"
        no_steps = "no optimizer stepped on parameters that several ranks share"
        # Beside flat shards of the weights, as FSDP1 and ZeRO-3 keep them, only buffers are replicated.
        has_only_buffers = self.copies.layouts.buffers and self.replicas.compared(self._separate)
        if (
            self._weight_samples
            or self.copies.nothing_is_replicated
            or (has_only_buffers and not self.copies.undecided)
        ):
            no_steps = ""
        elif self.copies.undecided:
            no_steps = (
                "parameters that began equal on several ranks diverged, and instep cannot tell whether they are "
                "replicas; if they are shards or experts, initialize them with a different seed on each rank"
            )
        reasons = {
            "hang": whole or partly or self._unordered or no_calls,
            "drift": whole or self._unexplained or no_steps,
        }
        return {kind: reason for kind, reason in reasons.items() if reason}

    @property
    def _weight_samples(self) -> int:
        return max(self.replicas.compared({*self._separate, *self.copies.layouts.buffers}), self.copies.compared)

    def examined(self) -> dict[str, str]:
        """By kind, how much was compared."""
        ranks = phrases.count(self.world, "rank")
        examined = {"hang": f"{ranks}, {phrases.count(self.call_log.compared, 'collective')}"}
        if samples := self._weight_samples:
            ended_equal = self.replicas.ended_equal(self.copies.layouts.buffers)
            ended_equal |= self.copies.ended_equal and not self.replicas.divergences
            examined["drift"] = f"{ranks}, {phrases.count(samples, 'weight comparison')}"
            examined["drift"] += ", the last complete" * ended_equal
            if undecided := self.copies.undecided:
                examined["drift"] += f", without {phrases.count(undecided, 'parameter')} that may be shards"
            if left_out := self.copies.layouts.left_out:
                examined["drift"] += f", without {phrases.count(left_out, 'tensor')} of an unknown layout"
        elif samples := self.replicas.compared(self._separate):
            examined["drift"] = f"{ranks}, {phrases.count(samples, 'buffer comparison')}"
        return examined

    def not_applicable(self) -> dict[str, str]:
        """By kind, why it is certain that there was nothing to compare."""
        if "drift" in self.examined() or not self.copies.nothing_is_replicated:
            return {}
        return {"drift": "each rank holds its own part of the weights, so there are no replicas"}
