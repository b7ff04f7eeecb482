"""Experiments that tell a difference that is the script's from one that the reference brought in."""

from instep.check.scaling import events
from instep.check.scaling.analysis import NoVerdict, differences, forward
from instep.check.scaling.analysis.evidence import Evidence
from instep.check.scaling.launch_events import Run
from instep.check.scaling.launches import Broke, Launcher
from instep.report.places import line

_SAME = 1e-9  # a control sums the same float64 numbers in another order


def is_same(one: Run, other: Run, steps: int) -> bool:
    pairs = zip(one.steps[:steps], other.steps, strict=False)
    found = [differences.between(ours, theirs, "unclipped") for ours, theirs in pairs]
    return len(found) == steps and all(each.size <= _SAME or not each.is_finite for each in found)


def refuse_loose_values(launcher: Launcher, ranks: Run, reference: Run) -> None:
    """Raises if a value that could not be joined changes the gradients when it is drawn anew."""

    def matter(some: list[events.Loose]) -> bool:
        try:
            redrawn = launcher.ranks(float64=True, redrawn=frozenset(each.site for each in some))
        except Broke:
            return True
        return not is_same(redrawn, ranks, launcher.orders.steps)

    loose = reference.of(events.Loose)
    if unjoined := [each for each in loose if not each.site]:
        loose = unjoined[:1]
    elif not (loose and matter(loose)):
        return
    while len(loose) > 1:
        half = len(loose) // 2
        loose = loose[:half] if matter(loose[:half]) else loose[half:]
    raise NoVerdict(f"at {line(loose[0].place)} {loose[0].what}")


def misplaced_noise(launcher: Launcher, reference: Run) -> list[events.Noise]:
    """Noise meets other samples than on the ranks if the script sorts its batch, or puts two views in a row.

    The reference's gradient then depends on the order in which the ranks are joined.
    """
    orders, noise = launcher.orders, reference.of(events.Noise)
    if not noise or orders.flattened or len(orders.lineages) == 1:
        return []
    return [] if is_same(launcher.reference(float64=True, shift=1), reference, orders.steps) else noise


def annealed_weights(launcher: Launcher, recording: Run, evidence: Evidence) -> dict[str, float]:
    """Weights that differ and also move from step to step. N times fewer steps may rightly move them faster."""
    if launcher.orders.pinned or not (weights := forward.differing_weights(evidence)):
        return {}
    sizes = [ranks[0].sizes for ranks in recording.steps[: launcher.orders.steps]]
    alike = [step for step, each in enumerate(sizes) if step != evidence.step and each == sizes[evidence.step]]
    if not alike:
        return {}
    other = launcher.ranks(traced=alike[-1]).of(events.Op, 0)
    moved = (op for op in other if op.site in weights and op.numbers and op.numbers != [weights[op.site]])
    return {op.site: max(op.numbers[0], weights[op.site], key=abs) for op in moved}
