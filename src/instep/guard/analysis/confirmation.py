"""Holds a deadlock that the records suggest against a look at the ranks themselves."""

from collections.abc import Collection, Mapping

from instep.guard.analysis import deadlock
from instep.guard.analysis.call_log import CallLog
from instep.guard.events import HOST, Snapshot
from instep.guard.messages import PendingCalls, TraceExcerpt

_UNSEEN = Snapshot(other_threads=True)  # of a rank that did not answer, as in a long call that holds the GIL


def confirm(
    call_log: CallLog,
    pending_calls: Mapping[int, PendingCalls],
    left: Collection[int],
    suspected: deadlock.Waits,
    excerpts: Mapping[int, TraceExcerpt],
) -> deadlock.Waits:
    snapshots = {rank: each.snapshot or _UNSEEN for rank, each in excerpts.items() if not each.ended}
    certain = {
        rank: _without_setup(call_log, pending) if not snapshots.get(rank, _UNSEEN).issuing else pending
        for rank, pending in pending_calls.items()
    }
    held = {
        rank: pending
        for rank, pending in certain.items()
        if rank not in snapshots or rank not in suspected or _holds(rank, pending, snapshots[rank], suspected)
    }
    observed = deadlock.Observed(
        {rank for rank, snapshot in snapshots.items() if snapshot.in_device_sync},
        {entry for excerpt in excerpts.values() if excerpt.snapshot for entry in excerpt.snapshot.unfinished_sends},
    )
    return deadlock.prove(call_log, held, left, observed)


def _without_setup(call_log: CallLog, pending: PendingCalls) -> PendingCalls:
    """A first call on NCCL holds the host only if the communicator had not been set up before."""
    moves = [move for move in pending.moves if move.lane != HOST or call_log.logs[move.channel].channel.blocks_host]
    return PendingCalls(moves, pending.lanes)


def _holds(rank: int, pending: PendingCalls, snapshot: Snapshot, suspected: deadlock.Waits) -> bool:
    if (
        any(move.lane == HOST for move in pending.moves)
        and not snapshot.in_collective
        and suspected[rank][0].lane == HOST
    ):
        return False
    # Another thread may be about to make the rank's first call on a channel that a peer waits in.
    awaited = {move.channel for move, lacking in suspected.values() if rank in lacking}
    return not (snapshot.other_threads and awaited - pending.lanes.keys())
