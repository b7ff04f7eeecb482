"""Says who waits for whom, where there is no proof of a hang."""

from collections.abc import Mapping

from instep.guard.analysis.deadlock import Waits
from instep.guard.analysis.timeline import Timeline, describe, where
from instep.guard.messages import TraceExcerpt
from instep.report import phrases

_MOST_LINES = 4


def groups(waits: Waits) -> list[tuple[list[int], tuple[int, int], list[int]]]:
    """The ranks in each call, that call's channel and index, and the ranks that it lacks."""
    found: dict[tuple[int, int], tuple[list[int], tuple[int, int], list[int]]] = {}
    for rank in sorted(waits):
        move, lacking = waits[rank]
        entry = move.channel, move.index
        if entry not in found:
            found[entry] = [], entry, list(lacking)
        found[entry][0].append(rank)
    return list(found.values())


def worth_asking(waits: Waits) -> list[int]:
    chosen = groups(waits)[:_MOST_LINES]
    awaited = dict.fromkeys(rank for _, _, lacking in chosen for rank in lacking if rank not in waits)
    return [*(ranks[0] for ranks, _, _ in chosen), *[*awaited][:_MOST_LINES]]


def notice(waits: Waits, excerpts: Mapping[int, TraceExcerpt], silent: Mapping[int, str], seconds: float) -> str:
    """`silent` says what is known of the ranks that sent no trace excerpt."""
    lines = [f"ranks have waited for {seconds:.0f} s. That is no proof of a hang, so the job keeps running."]
    for ranks, entry, lacking in groups(waits)[:_MOST_LINES]:
        issue = Timeline(excerpts[ranks[0]]).issue(*entry) if ranks[0] in excerpts else None
        call = describe(issue) if issue else waits[ranks[0]][0].op
        lines.append(f"{phrases.ranks(ranks)} wait{'s' * (len(ranks) == 1)} for {phrases.ranks(lacking)} in {call}")
    for rank in worth_asking(waits):
        if rank not in waits:
            lines.append(f"rank {rank} {whereabouts(excerpts[rank]) if rank in excerpts else silent[rank]}")
    return "\n  ".join(lines)


def root_of(waits: Waits, rank: int) -> int:
    """Follows the waits from a rank to one that waits for nobody, or that closes a cycle."""
    seen = {rank}
    while rank in waits and (lacked := waits[rank][1][0]) not in seen:
        seen.add(rank := lacked)
    return rank


def after_timeout(
    rank: int, awaited: int, waits: Waits, excerpts: Mapping[int, TraceExcerpt], silent: str, seconds: float
) -> str:
    move = waits[rank][0]
    issue = Timeline(excerpts[rank]).issue(move.channel, move.index) if rank in excerpts else None
    return (
        f"rank {rank} ended after waiting {seconds:.0f} s in {describe(issue) if issue else move.op}. If that was a "
        f"timeout, as from NCCL's watchdog, the cause is rank {awaited}, which did not get there.\n"
        f"  rank {awaited} {whereabouts(excerpts[awaited]) if awaited in excerpts else silent}"
    )


def whereabouts(excerpt: TraceExcerpt) -> str:
    timeline, ended = Timeline(excerpt), excerpt.ended
    step = f"at step {timeline.step_at(timeline.end)}"
    if ended and ended.error:
        return f"raised {ended.error.summary} ({step}{''.join(f', {where(place)}' for place in ended.stack[:1])})"
    if ended:
        last = f", after {describe(timeline.issues[-1])}" if timeline.issues else ""
        return f"{'was killed or crashed' if ended.fate == 'vanished' else 'has ended'} {step}{last}"
    if not excerpt.snapshot:
        return f"does not answer {step}: it is stopped, or in a long call that holds the GIL"
    stack = excerpt.snapshot.stack
    return f"is {step}" + "".join(
        f", in {place.function} at {where(place)}: {place.source.strip()}" for place in stack[:1]
    )
