"""Records what N ranks were given and what they made of it, and plays that recording to one process or to N."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from instep.check.scaling.events import Orders
from instep.check.scaling.probes import (
    batches,
    constants,
    gradients,
    journal,
    models,
    noise,
    precision,
    rows,
    schedules,
    spawning,
    tape,
    tracing,
    watching,
    weights,
)
from instep.instrument import steps, user_code
from instep.torch_compat import patch

_LONGEST_PAUSE = 0.05


def install(settings: dict[str, Any], directory: Path) -> None:
    orders = msgspec.convert(settings, Orders)
    journal.begin(directory, orders)
    if orders.role == "watch":
        return watching.install()
    if orders.role == "replay":
        tape.load(Path(orders.source), orders.lineages)
    if orders.own_ranks:
        spawning.install()
    if orders.told:
        constants.install(orders.told)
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
    patch.wrap(time, "sleep", _sleep)


def _sleep(original: Callable[[float], None], seconds: float) -> None:
    """The first run has sat through the script's pauses, such as for an upload; the others need not."""
    is_pause = steps.finished and user_code.is_user_file(sys._getframe(2).f_code.co_filename)
    original(min(seconds, _LONGEST_PAUSE) if is_pause else seconds)
