"""Proves that some ranks can never go on, by playing out everything that still could happen.

A lane is what stands still during a wait: the host on gloo, a stream on NCCL. Whatever is not known to be blocked is
taken to be free, and a free rank to issue whatever others need. So a slow rank is never part of a proof.
"""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from instep.guard.analysis.call_log import CallLog
from instep.guard.events import DEFAULT_STREAM, HOST, LATER, THREAD, Channel
from instep.guard.messages import PendingCall, PendingCalls

Waits = dict[
    int, tuple[PendingCall, Sequence[int]]
]  # by rank: the move that it is stuck in, and the ranks that it lacks


@dataclass(frozen=True)
class Observed:
    """What a look at the ranks adds to their records. None stands for all, to find out whether a look is worth it."""

    synced: Collection[int] | None = ()  # ranks whose host waits for the default stream
    unfinished_sends: Collection[tuple[int, int]] | None = ()  # by channel and index; so NCCL has not buffered them


NOTHING, EVERYTHING = Observed(), Observed(None, None)


def needs(channel: Channel, move: PendingCall, rank: int, observed: Observed) -> Sequence[int]:
    """The members without whose call this one cannot finish. NCCL may buffer what is only sent."""
    members = channel.members
    unbuffered = observed.unfinished_sends is None or (move.channel, move.index) in observed.unfinished_sends
    if channel.pair:
        return members if channel.blocks_host or rank == members[1] or unbuffered else ()
    if move.root is None or (unbuffered and not channel.blocks_host):
        return members
    receives = (rank == move.root) == (move.op in ("reduce", "gather"))
    if rank != move.root:
        return (move.root,) if receives or channel.blocks_host else ()
    if receives or (channel.blocks_host and move.op == "scatter"):
        return members
    # Gloo broadcasts along a tree, in which the root is sure to serve only the next member itself.
    return (members[(members.index(rank) + 1) % len(members)],) if channel.blocks_host else ()


def unanswered(call_log: CallLog, pending_calls: Mapping[int, PendingCalls]) -> Waits:
    """Who may wait at present for a call that another rank has not issued. This is no proof of anything."""
    return _Simulation(call_log, pending_calls, (), EVERYTHING, may_issue_later=False).run()


def prove(
    call_log: CallLog, pending_calls: Mapping[int, PendingCalls], left: Collection[int], observed: Observed = NOTHING
) -> Waits:
    """The waits that can never end."""
    return _Simulation(call_log, pending_calls, left, observed, may_issue_later=True).run()


class _Simulation:
    def __init__(
        self,
        call_log: CallLog,
        pending_calls: Mapping[int, PendingCalls],
        left: Collection[int],
        observed: Observed,
        may_issue_later: bool,
    ) -> None:
        self._ledger, self._pending_calls, self._left = call_log, pending_calls, left
        self._observed, self._hopeful = observed, may_issue_later
        self._lanes: dict[int, dict[str, deque[PendingCall]]] = {}
        self._queued: set[tuple[int, int, int]] = set()  # issued by the host, but behind a wait on their stream
        self._lacking: dict[tuple[int, int, Sequence[int]], list[int]] = {}
        for rank, pending in pending_calls.items():
            for move in pending.moves:
                self._lanes.setdefault(rank, {}).setdefault(move.lane, deque()).append(move)
                if move.issues and may_issue_later:
                    self._queued.add((rank, move.channel, move.index))

    def run(self) -> Waits:
        lanes = [(rank, moves) for rank, own in self._lanes.items() for moves in own.values()]
        while sum(self._advance(rank, moves) for rank, moves in lanes):
            lanes = [lane for lane in lanes if lane[1]]
            self._lacking = {key: ranks for key, ranks in self._lacking.items() if not ranks}
        return {rank: (moves[0], self._lacks(rank, moves[0])) for rank, moves in reversed(lanes) if moves}

    def _advance(self, rank: int, moves: deque[PendingCall]) -> bool:
        before = len(moves), len(self._queued)
        while moves:
            if moves[0].issues:
                self._queued.discard((rank, moves[0].channel, moves[0].index))
            if moves[0].waits and self._lacks(rank, moves[0]):
                break
            moves.popleft()
        return before != (len(moves), len(self._queued))

    def _lacks(self, rank: int, move: PendingCall) -> list[int]:
        # Worked out once a sweep for all who wait in the same call, which keeps a sweep linear in the ranks.
        key = move.channel, move.index, needs(self._ledger.logs[move.channel].channel, move, rank, self._observed)
        if key not in self._lacking:
            self._lacking[key] = [member for member in key[2] if not self._may_start(member, move)]
        return self._lacking[key]

    def _may_start(self, rank: int, move: PendingCall) -> bool:
        if self._ledger.has_issued(rank, move.channel, move.index):
            return (rank, move.channel, move.index) not in self._queued
        return self._hopeful and rank not in self._left and self._may_issue(rank, move.channel)

    def _may_issue(self, rank: int, channel: int) -> bool:
        blocked = {lane for lane, moves in self._lanes.get(rank, {}).items() if moves} - {LATER}
        if not blocked:
            return True
        lanes = self._pending_calls[rank].lanes
        if THREAD in lanes.get(channel, ()):
            return True
        if HOST in blocked or self._host_waits_for_stream(rank, blocked):
            return False
        streams = set(lanes.get(channel) or {lane for each in lanes.values() for lane in each} - {HOST, THREAD})
        return self._ledger.logs[channel].channel.blocks_host or not streams <= blocked

    def _host_waits_for_stream(self, rank: int, blocked: set[str]) -> bool:
        """A wait for NCCL's barrier also holds the host, until the stream has got that far."""
        if DEFAULT_STREAM in blocked and (self._observed.synced is None or rank in self._observed.synced):
            return True
        return any(move.waits and move.op == "barrier" for lane in blocked for move in self._lanes[rank][lane])
