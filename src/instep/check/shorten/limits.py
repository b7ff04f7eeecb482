"""How much of a job a check runs, and what it falls back on when that is too much or upsets the script."""

from msgspec.structs import replace

from instep.check.launch.plan import Limits

LIGHT = Limits(
    whole=24, head=11, samples=256, epochs=3, steps=100, workers=4, parameters=2_000_000, elements=500_000, seconds=4
)
MEDIUM = Limits(
    whole=6, head=3, samples=8, epochs=2, steps=14, workers=2, parameters=15_000_000, elements=2_000_000, seconds=10
)
HEAVY = Limits(whole=3, head=2, samples=2, epochs=2, steps=6, workers=2, seconds=20, tightest=True)


def tighter(limits: Limits, parameters: int) -> Limits:
    """What has been given up already, because the script could not bear it, stays given up."""
    fits_medium = limits.parameters == LIGHT.parameters and parameters <= (MEDIUM.parameters or 0)
    chosen = MEDIUM if fits_medium else HEAVY
    if limits.whole is None or limits.head > LIGHT.head:
        chosen = replace(chosen, whole=limits.whole, head=limits.head)
    return replace(chosen, samples=None) if limits.samples is None else chosen


def with_longer_epochs(limits: Limits) -> Limits | None:
    """For a script that accumulates more batches in a step than a shortened epoch has."""
    if limits.whole is None or limits.head >= 63:
        return None
    head = 15 if limits.head < LIGHT.head else 63
    return replace(limits, whole=head + 1, head=head)


def gentler(limits: Limits, altered: set[str]) -> Limits | None:
    """Give up one of the things that were done to the script."""
    if "cut" in altered:
        return replace(limits, samples=None)
    return replace(limits, whole=None) if "shortened" in altered else None
