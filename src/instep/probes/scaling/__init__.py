"""Records what N ranks were given and what they made of it, and plays that recording to one process or to N."""

from pathlib import Path
from typing import Any

import msgspec

from instep.probes.scaling import (
    batches,
    gradients,
    models,
    noise,
    notes,
    precision,
    rows,
    schedules,
    tape,
    tracing,
    watching,
    weights,
)
from instep.records.scaling import Orders


def install(settings: dict[str, Any], directory: Path) -> None:
    orders = msgspec.convert(settings, Orders)
    notes.begin(directory, orders)
    if orders.role == "watch":
        return watching.install()
    if orders.role == "replay":
        tape.load(Path(orders.source), orders.lineages)
    if orders.float64:
        precision.install()
    for probe in (models, weights, gradients, schedules):
        probe.install()
    if orders.seam != "none":
        batches.install()
        noise.install()
    if orders.seam == "rows":
        rows.install()
    tracing.install()
