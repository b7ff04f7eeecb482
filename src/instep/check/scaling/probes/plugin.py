"""Records what N ranks were given and what they computed, and replays that recording on one process or on N."""

from pathlib import Path
from typing import Any

import msgspec

from instep.check.scaling.events import ReplayConfig
from instep.check.scaling.layouts.probes.plugin import probes_for
from instep.check.scaling.probes import overrides
from instep.check.scaling.probes.adjustments import Adjustments
from instep.check.scaling.probes.batches import LoaderReplay
from instep.check.scaling.probes.context import ProbeContext, ScalingProbe
from instep.check.scaling.probes.first_run import FirstRunProbe
from instep.check.scaling.probes.float64 import Float64Script
from instep.check.scaling.probes.gradients import GradientProbe
from instep.check.scaling.probes.models import ModelLabels
from instep.check.scaling.probes.random_draws import DrawReplay
from instep.check.scaling.probes.rows import RowReplay
from instep.check.scaling.probes.schedules import SchedulerProbe
from instep.check.scaling.probes.tracing import StepTracer
from instep.check.scaling.probes.weights import WeightReplay
from instep.check.shorten.pauses import PauseProbe


def install(settings: dict[str, Any], directory: Path) -> None:
    context = ProbeContext(msgspec.convert(settings, ReplayConfig), directory)
    for override in filter(None, (context.config.world_size_override, context.config.batch_size_override)):
        overrides.install(override)
    if context.config.layout:
        for probe in (*probes_for(context, directory), PauseProbe()):
            probe.install()
    else:
        (FirstRunProbe if context.config.role == "watch" else ReplayProbes)(context).install()


class ReplayProbes(ScalingProbe):
    """All probes of a launch that records or replays. They hear of a call in the order in which they are installed."""

    def install(self) -> None:
        context, config = self.context, self.config
        models, schedulers, batches = ModelLabels(context), SchedulerProbe(context), LoaderReplay(context)
        gradients = GradientProbe(context, models, schedulers)
        probes: list[ScalingProbe] = [Float64Script(context, models)] if config.float64 else []
        probes += models, WeightReplay(context, models), gradients, schedulers
        if config.batch_source != "none":
            probes += batches, DrawReplay(context, models, gradients, batches)
        else:
            from instep.check.scaling.probes.exact_trainers import ExactTrainerProbe  # which loads all of Exact

            probes.append(ExactTrainerProbe(context))
        if config.batch_source == "rows":
            probes.append(RowReplay(context, models, gradients))
        probes.append(Adjustments(context))
        if config.traced is not None:
            probes.append(StepTracer(context, models, gradients))
        for probe in probes:
            self.include(probe)
        (pauses := PauseProbe()).install()
        self.keep(pauses)
