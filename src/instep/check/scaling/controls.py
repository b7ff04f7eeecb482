"""Experiments that tell a difference that is the script's from one that the reference brought in."""

from instep.check.scaling import events
from instep.check.scaling.analysis import NoVerdict, differences, forward
from instep.check.scaling.analysis.traced_step import TracedStep
from instep.check.scaling.launch_events import ScalingRecords
from instep.check.scaling.launches import ReplayFailed, ReplayLauncher
from instep.report.places import line

_SAME = 1e-9  # a control sums the same float64 numbers in another order


def is_same(one: ScalingRecords, other: ScalingRecords, steps: int) -> bool:
    pairs = zip(one.steps[:steps], other.steps, strict=False)
    found = [differences.between(ours, theirs, "unclipped") for ours, theirs in pairs]
    return len(found) == steps and all(each.size <= _SAME or not each.is_finite for each in found)


def refuse_unjoinable_values(launcher: ReplayLauncher, ranks: ScalingRecords, reference: ScalingRecords) -> None:
    """Raises if a value that could not be joined changes the gradients when it is drawn anew."""

    def matter(some: list[events.Unjoinable]) -> bool:
        try:
            redrawn = launcher.ranks(float64=True, redrawn=frozenset(each.site for each in some))
        except ReplayFailed:
            return True
        return not is_same(redrawn, ranks, launcher.config.steps)

    unjoinable = reference.of(events.Unjoinable)
    if batches := [each for each in unjoinable if not each.site]:
        unjoinable = batches[:1]
    elif not (unjoinable and matter(unjoinable)):
        return
    while len(unjoinable) > 1:
        half = len(unjoinable) // 2
        unjoinable = unjoinable[:half] if matter(unjoinable[:half]) else unjoinable[half:]
    raise NoVerdict(f"at {line(unjoinable[0].place)} {unjoinable[0].what}")


def misplaced_noise(launcher: ReplayLauncher, reference: ScalingRecords) -> list[events.JoinedDraw]:
    """Noise meets other samples than on the ranks if the script sorts its batch, or puts two views in a row.

    The reference's gradient then depends on the order in which the ranks are joined.
    """
    config, noise = launcher.config, reference.of(events.JoinedDraw)
    if not noise or config.constant_draws or len(config.lineages) == 1:
        return []
    return [] if is_same(launcher.reference(float64=True, shift=1), reference, config.steps) else noise


def refuse_misplaced_sample_draws(launcher: ReplayLauncher, reference: ScalingRecords) -> None:
    """Raises if draws for single samples meet other samples than on the ranks, which shows as misplaced noise does."""
    config, draws = launcher.config, [each for each in reference.of(events.AssumedJoin) if each.is_per_sample]
    if not draws or len(config.lineages) == 1:
        return
    if not is_same(launcher.reference(float64=True, shift=1), reference, config.steps):
        raise NoVerdict(
            f"at {line(draws[0].place)} random numbers are generated for single samples, "
            "which one process visits in another order"
        )


def annealed_weights(launcher: ReplayLauncher, recording: ScalingRecords, traced: TracedStep) -> dict[str, float]:
    """Weights that differ and also move from step to step. N times fewer steps may rightly move them faster."""
    if launcher.config.fixed_factors or not (weights := forward.differing_weights(traced)):
        return {}
    sizes = [ranks[0].sizes for ranks in recording.steps[: launcher.config.steps]]
    alike = [step for step, each in enumerate(sizes) if step != traced.step and each == sizes[traced.step]]
    if not alike:
        return {}
    other = launcher.ranks(traced=alike[-1]).of(events.TracedOp, 0)
    moved = (op for op in other if op.site in weights and op.numbers and op.numbers != [weights[op.site]])
    return {op.site: max(op.numbers[0], weights[op.site], key=abs) for op in moved}
