"""Holds a deadlock that the records suggest against a look at the ranks themselves."""

from collections.abc import Collection, Mapping

from instep.guard.analysis import deadlock
from instep.guard.analysis.ledger import Ledger
from instep.guard.events import HOST, Snapshot
from instep.guard.messages import Dossier, Standing

_UNSEEN = Snapshot(other_threads=True)  # of a rank that did not answer, as in a long call that holds the GIL


def confirm(
    ledger: Ledger,
    standings: Mapping[int, Standing],
    left: Collection[int],
    suspected: deadlock.Waits,
    dossiers: Mapping[int, Dossier],
) -> deadlock.Waits:
    snapshots = {rank: each.snapshot or _UNSEEN for rank, each in dossiers.items() if not each.ended}
    certain = {
        rank: _without_setup(ledger, standing) if not snapshots.get(rank, _UNSEEN).issuing else standing
        for rank, standing in standings.items()
    }
    held = {
        rank: standing
        for rank, standing in certain.items()
        if rank not in snapshots or rank not in suspected or _holds(rank, standing, snapshots[rank], suspected)
    }
    observed = deadlock.Observed(
        {rank for rank, snapshot in snapshots.items() if snapshot.in_device_sync},
        {entry for dossier in dossiers.values() if dossier.snapshot for entry in dossier.snapshot.unfinished_sends},
    )
    return deadlock.prove(ledger, held, left, observed)


def _without_setup(ledger: Ledger, standing: Standing) -> Standing:
    """A first call on NCCL holds the host only if the communicator had not been set up before."""
    moves = [move for move in standing.moves if move.lane != HOST or ledger.books[move.channel].channel.blocks_host]
    return Standing(moves, standing.lanes)


def _holds(rank: int, standing: Standing, snapshot: Snapshot, suspected: deadlock.Waits) -> bool:
    if (
        any(move.lane == HOST for move in standing.moves)
        and not snapshot.in_collective
        and suspected[rank][0].lane == HOST
    ):
        return False
    # Another thread may be about to make the rank's first call on a channel that a peer waits in.
    awaited = {move.channel for move, lacking in suspected.values() if rank in lacking}
    return not (snapshot.other_threads and awaited - standing.lanes.keys())
