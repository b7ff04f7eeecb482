"""All probes of a launch that surveys or compares a model-parallel job."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from instep.check.scaling.layouts.probes.data import DataProbe, EarlyDraws, JoinedBatches, NotedRows
from instep.check.scaling.layouts.probes.iterations import Iterations
from instep.check.scaling.layouts.probes.parameters import Fills, ParameterKeys
from instep.check.scaling.layouts.probes.steps import LayoutStepProbe
from instep.check.scaling.layouts.probes.survey import Survey
from instep.check.scaling.layouts.probes.values import ValueProbe
from instep.check.scaling.probes.adjustments import Adjustments
from instep.check.scaling.probes.context import ProbeContext, ScalingProbe
from instep.check.scaling.probes.float64 import Float64Script
from instep.check.scaling.probes.gradients import GradientProbe
from instep.check.scaling.probes.models import ModelLabels
from instep.check.scaling.probes.random_draws import DrawReplay
from instep.check.scaling.probes.schedules import SchedulerProbe


def probes_for(context: ProbeContext, directory: Path) -> Iterator[ScalingProbe]:
    """In the order in which they are to be installed."""
    config, models, schedulers = context.config, _Optimizers(context), SchedulerProbe(context)
    batches, steps = JoinedBatches(context), _Steps(context, models, schedulers)
    iterations = Iterations(context, models, steps)
    keys, fills, data = ParameterKeys(iterations), Fills(iterations), DataProbe(iterations)
    if config.float64:
        yield Float64Script(context, models)
    yield from (models, steps, schedulers, iterations, keys, fills, data, batches)
    yield from (DrawReplay(context, models, steps, batches), EarlyDraws(iterations, batches))
    if config.batch_source == "rows":
        rows = NotedRows(context, models, steps)
        rows.data = data
        yield rows
    yield Adjustments(context)
    survey = Survey(iterations, keys, fills, directory)
    yield survey if iterations.layout.role == "survey" else LayoutStepProbe(iterations, keys)
    yield ValueProbe(iterations, keys, fills, survey.read.add)


class _Optimizers(ModelLabels):
    """Shows a step no parameters: `LayoutStepProbe` records their gradients, piece by piece."""

    def parameters_of(self, optimizer: Optimizer) -> Iterator[Any]:
        return iter(())

    def trained(self) -> list[Any]:
        parameters_of = super().parameters_of
        return [each for optimizer in list(self.optimizers) for each in parameters_of(optimizer)]


class _Steps(GradientProbe):
    def _clipping(self, *args: Any) -> None:
        """`LayoutStepProbe` sees clipping among the changes to a gradient."""
