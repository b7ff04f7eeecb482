"""How much of a job a check runs, and what it falls back on when that is too much or upsets the script."""

from msgspec.structs import replace

from instep.check.launch.plan import Limits

_GIGA = 1_000_000_000
# One CPU core does about 50 G multiply-adds a second, so the work of these three takes about 4, 10 and 20 seconds.
# Each time limit is twice that, so that the count decides wherever the work can be counted.
LIGHT = Limits(
    whole=24, head=11, samples=256, epochs=3, steps=100, workers=4,
    parameters=2_000_000, elements=500_000, work=200 * _GIGA, seconds=8,
)  # fmt: skip
MEDIUM = Limits(
    whole=6, head=3, samples=8, epochs=2, steps=14, workers=2,
    parameters=15_000_000, elements=2_000_000, work=500 * _GIGA, seconds=20,
)  # fmt: skip
HEAVY = Limits(whole=3, head=2, samples=2, epochs=2, steps=6, workers=2, work=1000 * _GIGA, seconds=40, tightest=True)

# A launch that runs epochs or loops in full is begun only within these, which is about two minutes.
MOST_BATCHES_IN_FULL = 4000
MOST_WORK_IN_FULL = 6000 * _GIGA
# With its last batch an epoch then has 16 or 64, the usual numbers of batches to accumulate.
_LONGER_HEAD, _LONGEST_HEAD = 15, 63


def tighter(limits: Limits, parameters: int) -> Limits:
    """What has been given up already, because the script could not bear it, stays given up."""
    fits_medium = limits.parameters == LIGHT.parameters and parameters <= (MEDIUM.parameters or 0)
    chosen = MEDIUM if fits_medium else HEAVY
    if limits.whole is None or limits.head > LIGHT.head:
        chosen = replace(chosen, whole=limits.whole, head=limits.head)
    return replace(chosen, samples=None) if limits.samples is None else chosen


def with_longer_epochs(limits: Limits) -> Limits | None:
    """For a script that accumulates more batches in a step than a shortened epoch has."""
    if limits.whole is None or limits.head >= _LONGEST_HEAD:
        return None
    head = _LONGER_HEAD if limits.head < LIGHT.head else _LONGEST_HEAD
    return replace(limits, whole=head + 1, head=head)


def gentler(limits: Limits, altered: set[str]) -> Limits | None:
    """Give up one of the things that were done to the script."""
    if "cut" in altered:
        return replace(limits, samples=None)
    return replace(limits, whole=None) if "shortened" in altered else None
