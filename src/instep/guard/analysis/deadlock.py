"""Proves that some ranks can never go on, by playing out everything that still could happen.

A lane is what stands still during a wait: the host on gloo, a stream on NCCL. Whatever is not known to be blocked is
taken to be free, and a free rank to issue whatever others need. So a slow rank is never part of a proof.
"""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from instep.guard.analysis.ledger import Ledger
from instep.guard.events import DEFAULT_STREAM, HOST, LATER, THREAD, Channel
from instep.guard.messages import Move, Standing

Waits = dict[int, tuple[Move, Sequence[int]]]  # by rank: the move that it is stuck in, and the ranks that it lacks


@dataclass(frozen=True)
class Observed:
    """What a look at the ranks adds to their records. None stands for all, to find out whether a look is worth it."""

    synced: Collection[int] | None = ()  # ranks whose host waits for the default stream
    unfinished_sends: Collection[tuple[int, int]] | None = ()  # by channel and index; so NCCL has not buffered them


NOTHING, EVERYTHING = Observed(), Observed(None, None)


def needs(channel: Channel, move: Move, rank: int, observed: Observed) -> Sequence[int]:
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


def unanswered(ledger: Ledger, standings: Mapping[int, Standing]) -> Waits:
    """Who may wait at present for a call that another rank has not issued. This is no proof of anything."""
    return _Play(ledger, standings, (), EVERYTHING, hopeful=False).run()


def prove(
    ledger: Ledger, standings: Mapping[int, Standing], left: Collection[int], observed: Observed = NOTHING
) -> Waits:
    """The waits that can never end."""
    return _Play(ledger, standings, left, observed, hopeful=True).run()


class _Play:
    def __init__(
        self,
        ledger: Ledger,
        standings: Mapping[int, Standing],
        left: Collection[int],
        observed: Observed,
        hopeful: bool,
    ) -> None:
        self._ledger, self._standings, self._left = ledger, standings, left
        self._observed, self._hopeful = observed, hopeful
        self._lanes: dict[int, dict[str, deque[Move]]] = {}
        self._queued: set[tuple[int, int, int]] = set()  # issued by the host, but behind a wait on their stream
        self._lacking: dict[tuple[int, int, Sequence[int]], list[int]] = {}
        for rank, standing in standings.items():
            for move in standing.moves:
                self._lanes.setdefault(rank, {}).setdefault(move.lane, deque()).append(move)
                if move.issues and hopeful:
                    self._queued.add((rank, move.channel, move.index))

    def run(self) -> Waits:
        lanes = [(rank, moves) for rank, own in self._lanes.items() for moves in own.values()]
        while sum(self._advance(rank, moves) for rank, moves in lanes):
            lanes = [lane for lane in lanes if lane[1]]
            self._lacking = {key: ranks for key, ranks in self._lacking.items() if not ranks}
        return {rank: (moves[0], self._lacks(rank, moves[0])) for rank, moves in reversed(lanes) if moves}

    def _advance(self, rank: int, moves: deque[Move]) -> bool:
        before = len(moves), len(self._queued)
        while moves:
            if moves[0].issues:
                self._queued.discard((rank, moves[0].channel, moves[0].index))
            if moves[0].waits and self._lacks(rank, moves[0]):
                break
            moves.popleft()
        return before != (len(moves), len(self._queued))

    def _lacks(self, rank: int, move: Move) -> list[int]:
        # Worked out once a sweep for all who wait in the same call, which keeps a sweep linear in the ranks.
        key = move.channel, move.index, needs(self._ledger.books[move.channel].channel, move, rank, self._observed)
        if key not in self._lacking:
            self._lacking[key] = [member for member in key[2] if not self._may_start(member, move)]
        return self._lacking[key]

    def _may_start(self, rank: int, move: Move) -> bool:
        if self._ledger.has_issued(rank, move.channel, move.index):
            return (rank, move.channel, move.index) not in self._queued
        return self._hopeful and rank not in self._left and self._may_issue(rank, move.channel)

    def _may_issue(self, rank: int, channel: int) -> bool:
        blocked = {lane for lane, moves in self._lanes.get(rank, {}).items() if moves} - {LATER}
        if not blocked:
            return True
        lanes = self._standings[rank].lanes
        if THREAD in lanes.get(channel, ()):
            return True
        if HOST in blocked or self._host_waits_for_stream(rank, blocked):
            return False
        streams = set(lanes.get(channel) or {lane for each in lanes.values() for lane in each} - {HOST, THREAD})
        return self._ledger.books[channel].channel.blocks_host or not streams <= blocked

    def _host_waits_for_stream(self, rank: int, blocked: set[str]) -> bool:
        """A wait for NCCL's barrier also holds the host, until the stream has got that far."""
        if DEFAULT_STREAM in blocked and (self._observed.synced is None or rank in self._observed.synced):
            return True
        return any(move.waits and move.op == "barrier" for lane in blocked for move in self._lanes[rank][lane])
