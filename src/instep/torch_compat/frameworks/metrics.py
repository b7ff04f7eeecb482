"""Of a torchmetrics Metric."""

from typing import Any

TESTED = "torchmetrics 1.9"

UPDATES = "_update_count"
BATCH_VALUE = "_forward_cache"  # what `forward` returned last, which Lightning logs for the step
COMPUTED = "_computed"

NAMES = (UPDATES, BATCH_VALUE, COMPUTED, "_reductions")


def reductions(metric: Any) -> dict[str, str | None]:
    """For each state, how ranks combine it: "sum", "max", "min", "cat", None or another function's name."""
    return {
        name: reduce and getattr(reduce, "__name__", "custom").removeprefix("dim_zero_")
        for name, reduce in metric._reductions.items()
    }
