"""One attempt at one job, as seen from one launcher: its ranks here, and the judge or the way to it."""

from collections.abc import Callable

from instep.guard.events import RankJoined
from instep.guard.launcher.judge import JobJudge
from instep.guard.launcher.rank_reader import RankReader
from instep.guard.launcher.relay import LOST_SECONDS, HostMessage, Relay, interval
from instep.guard.messages import Downward, Notice, Release, TraceRequest, Upward
from instep.report import Kind, phrases

KINDS: tuple[Kind, ...] = "hang", "drift"

_SNAPSHOT_SECONDS = 1.0
_GATHER_SECONDS = 0.5  # without torchrun: how long ranks of one launcher may take to show up after the first collective
_CLOSING_SECONDS = 5.0
_MOST_HELD = 10_000  # messages; ranks that train send that many in minutes, and all have joined long before


class WatchedJob:
    def __init__(
        self, joined: RankJoined, new_judge: Callable[[int], JobJudge], on_news: Callable[[], None] = lambda: None
    ) -> None:
        """`on_news` is called, from another thread, when another host has given `tick` something to do."""
        self.name, self.world = joined.job, joined.world
        self.rank_readers: dict[int, RankReader] = {}
        self.judge: JobJudge | None = None  # with the watcher of rank 0
        self.relay: Relay | None = None
        self.gap = ""  # why this launcher cannot vouch for the job
        self.examined: dict[str, str] = {}
        self.not_applicable: dict[str, str] = {}
        self.done = False
        self._first, self._new_judge, self._on_news = joined, new_judge, on_news
        self._ranks: list[int] = []
        self._held: list[Upward] = []  # until it is clear where the judge is
        self._asks: list[tuple[TraceRequest, RankReader, float]] = []
        self._hosts: dict[int, tuple[HostMessage, float]] = {}  # by first rank: the last message, and when it came
        self._active_since = self._closing_since = self._polled = 0.0
        self._final_message_seen = False
        self._judged: dict[str, str] | None = None

    def add(self, rank_reader: RankReader) -> None:
        self.rank_readers[rank_reader.joined.rank] = rank_reader
        self._ranks.append(rank_reader.joined.rank)
        if rank_reader.joined.rank == 0:
            self.judge = self._new_judge(self.world)

    @property
    def urgent(self) -> bool:
        return bool(self._asks or (self.judge and self.judge.busy) or self._closing_since)

    def tick(self, now: float, closing: bool) -> list[Downward]:
        """Returns what this launcher has to act on."""
        upward: list[Upward] = []
        # The judge pays for each message, so the ranks of a large job report less often.
        if closing or self.urgent or now - self._polled >= interval(self.world):
            upward, self._polled = [news for each in self.rank_readers.values() if (news := each.poll(now))], now
        if closing or self._is_over():
            self._closing_since = self._closing_since or now
        self._connect(now)
        answers = self._answers(now)
        downward = self._judge(upward + answers, now) if self.judge else self._forward(upward, answers, now)
        for message in downward:
            self._obey(message, now)
        if self.relay and self.urgent:
            self.relay.hurry()
        self.done = self.done or (bool(self._closing_since) and self._is_finished(now))
        return downward

    @property
    def others_are_warned(self) -> bool:
        """The store may live in rank 0, which must therefore last until all launchers have heard the verdict."""
        if not (self.judge and self.relay) or self.relay.failure:
            return True
        return all(host_message.warned or first in self.judge.lost for first, (host_message, _) in self._hosts.items())

    def gaps(self) -> dict[str, str]:
        """By kind, why the job has not been checked in full."""
        if self._judged is not None:
            return self._judged
        return dict.fromkeys(KINDS, self.gap or "instep on rank 0's host gave no result")

    def discard(self) -> None:
        if self.relay:
            self.relay.stop()
            self.relay.join(0.5)
        for rank_reader in self.rank_readers.values():
            rank_reader.ring.release()
            if rank_reader.exited:
                rank_reader.discard()

    def _is_over(self) -> bool:
        """Other hosts' ranks may outlive the judge's own."""
        ended = all(rank_reader.ended for rank_reader in self.rank_readers.values())
        if self.judge and self.relay and not self.relay.failure:
            running = (rank for rank, fate in self.judge.fates.items() if fate == "running")
            return (
                ended
                and len(self.judge.fates) == self.world
                and not any(rank not in self.judge.lost for rank in running)
            )
        everyone = len(self.rank_readers) >= (self._first.local_world or self.world)
        return ended and (everyone or all(rank_reader.exited for rank_reader in self.rank_readers.values()))

    def _connect(self, now: float) -> None:
        if self.relay or self.gap or len(self.rank_readers) == self.world or self._first.local_world == self.world:
            return
        if not self._first.local_world:
            # Once a collective has returned every rank has joined, and those not seen here are elsewhere.
            active = any(rank_reader.ring.count > 1 for rank_reader in self.rank_readers.values())
            self._active_since = self._active_since or (now if active else 0.0)
            if not self._active_since or now - self._active_since < _GATHER_SECONDS:
                return
        elif len(self.rank_readers) < self._first.local_world:
            return
        if not self._first.store:
            self.gap = "the job has no TCPStore through which its launchers could compare their ranks"
            return
        self.relay = Relay(self._first.store, self.name, self.world, self.judge is not None, self._ranks, self._on_news)
        self.relay.start()

    def _judge(self, upward: list[Upward], now: float) -> list[Downward]:
        assert self.judge
        notices = self._hear_other_hosts(now)
        for message in [*self._held, *upward]:
            self.judge.receive(message, now)
        self._held = []
        if self._closing_since and (self._has_heard_all() or now - self._closing_since > _CLOSING_SECONDS):
            self.judge.close()
        downward = [*notices, *self.judge.tick(now)]
        if self.judge.closing and not self.judge.busy and not self._final_message_seen:
            downward, self._final_message_seen = (
                [*downward, Release(True, self.judge.gaps(), self.judge.examined(), self.judge.not_applicable())],
                True,
            )
        if self.relay:
            self.relay.post(downward)
        return downward

    def _has_heard_all(self) -> bool:
        assert self.judge
        if not self.relay or self.relay.failure or self.judge.settled:
            return True
        return (
            sum(fate != "running" or rank in self.judge.lost for rank, fate in self.judge.fates.items()) == self.world
        )

    def _hear_other_hosts(self, now: float) -> list[Downward]:
        assert self.judge
        while self.relay and self.relay.inbox:
            host_message = self.relay.inbox.popleft()
            self._hosts[min(host_message.ranks)] = host_message, now
            for rank in host_message.ranks:
                self.judge.lost.pop(rank, None)
            for message in host_message.messages:
                self.judge.receive(message, now)
        notices: list[Downward] = []
        for first, (host_message, heard) in self._hosts.items():
            running = any(self.judge.fates.get(rank, "running") == "running" for rank in host_message.ranks)
            if running and first not in self.judge.lost and now - heard > LOST_SECONDS:
                self.judge.lost.update(dict.fromkeys(host_message.ranks, host_message.host))
                notices.append(Notice(_lost(f"host {host_message.host} ({phrases.ranks(host_message.ranks)})")))
        return notices

    def _forward(self, upward: list[Upward], answers: list[Upward], now: float) -> list[Downward]:
        if not self.relay:
            self._held += upward
            if len(self._held) > _MOST_HELD:
                self.gap = self.gap or "this launcher's ranks did not all join the same job"
            if self.gap:
                self._held = []
            return []
        self.relay.post([*self._held, *upward, *answers])
        self._held = []
        downward = [self.relay.inbox.popleft() for _ in range(len(self.relay.inbox))]
        silent = bool(self.relay.failure) or now - self.relay.contact > LOST_SECONDS
        if silent and not self.gap and not self.done and not downward and not self._closing_since:
            self.gap = "instep on rank 0's host could not be reached"
            return [Notice(_lost("the host of rank 0"), everywhere=True)]
        self.gap = self.gap if silent else ""
        return downward

    def _obey(self, message: Downward, now: float) -> None:
        if isinstance(message, TraceRequest):
            for rank_reader in filter(None, map(self.rank_readers.get, message.ranks)):
                rank_reader.request_snapshot()
                self._asks.append((message, rank_reader, now + _SNAPSHOT_SECONDS))
        elif isinstance(message, Release):
            self._final_message_seen |= message.final
            if message.final:
                self._judged, self.examined, self.not_applicable = (
                    message.gaps,
                    message.examined,
                    message.not_applicable,
                )
            if not (message.final and self.judge and self.relay):  # then rank 0 holds the store until `discard`
                for rank_reader in self.rank_readers.values():
                    rank_reader.ring.release()

    def _answers(self, now: float) -> list[Upward]:
        due = [each for each in self._asks if each[1].ended or each[1].files.snapshot.exists() or now > each[2]]
        self._asks = [each for each in self._asks if each not in due]
        return [rank_reader.excerpt(ask) for ask, rank_reader, _ in due]

    def _is_finished(self, now: float) -> bool:
        if now - self._closing_since > 2 * _CLOSING_SECONDS:
            return True
        if not self.relay or self.relay.failure:
            return self._final_message_seen or not self.judge
        if not self.judge:
            self.relay.finishing = self._final_message_seen
            return self._final_message_seen and self.relay.said_last
        # The store may go down with this launcher, so the others must have read the last word first.
        waiting = (first for first, (host_message, _) in self._hosts.items() if not host_message.last)
        return self._final_message_seen and all(first in self.judge.lost for first in waiting)


def _lost(who: str) -> str:
    return (
        f"{who} is lost: instep there has stopped responding. It is down, unreachable or suspended; instep does not "
        "end the job."
    )
