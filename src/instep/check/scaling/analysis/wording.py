"""Turns causes and measurements into findings."""

import math
import os

from instep.check.scaling import events
from instep.check.scaling.analysis.differences import GradientDifference
from instep.check.scaling.analysis.traced_step import ScalingCause
from instep.instrument import precision
from instep.report import Finding, LayerError, Location, phrases, sources
from instep.report.catalogue import finding
from instep.report.places import line

_SWITCH = "average_tokens_across_devices"


def locations_of(cause: ScalingCause) -> list[Location]:
    """Each line once, with its first note."""
    places = {(place.file, place.line): (place, note) for place, note in cause.places[::-1] if place}
    order = dict.fromkeys((place.file, place.line) for place, _ in cause.places if place)
    return [Location.at(*places[key]) for key in order]


def fault(
    cause: ScalingCause, step: int, world: int, sizes: tuple[GradientDifference, GradientDifference] | None
) -> Finding:
    locations = locations_of(cause)
    details = [*cause.details, *_origin(cause.op)]
    if _SWITCH in cause.fix:
        locations = [*_setting_of(_SWITCH, cause), *locations]
    if sizes:
        details.insert(0, _measured(sizes[1]))
    else:
        details.append(
            "it changed nothing in the steps that were run; once the limit is reached, the updates are wrong"
        )
    fix = {"fix": cause.fix} if cause.fix else {}
    layers = _layers(*sizes) if sizes else []
    fields = {"step": step, "ranks": list(range(world)), "locations": locations, "details": details, "layers": layers}
    severity = "warning" if cause.slug == "per-rank-batchnorm" else "error"
    return finding(cause.slug, cause.message, severity=severity, **fields, **fix)


def zero_gradients(cause: ScalingCause, step: int, world: int) -> Finding:
    details = ["the model learns nothing, on any number of ranks"]
    return finding(
        cause.slug, cause.message, step=step, ranks=list(range(world)), locations=locations_of(cause), details=details
    )


def rounding(
    step: int,
    record: events.OptimizerStep,
    devices: int,
    unit: str,
    native: GradientDifference,
    float64: GradientDifference,
) -> Finding:
    message = f"{devices} {unit}s and one process differ only by rounding"
    slug, in_float64 = "float-rounding", "the difference vanishes"
    if precision.nature(native.size, float64.size) == "negligible":
        slug, message = (
            "below-resolution",
            f"{devices} {unit}s and one process differ by less than float32 can resolve",
        )
        in_float64 = f"they differ by {phrases.percent(float64.size)}"
    sizes = f"their gradients differ by {phrases.percent(native.size)}; in float64 {in_float64}"
    locations = [
        Location.at(place) for place in [record.backward_at or record.place] if place and slug != "float-rounding"
    ]
    return finding(
        slug, message, severity="note", step=step, details=[sizes], locations=locations, layers=_layers(native, float64)
    )


def compensated(record: events.OptimizerStep, devices: int) -> Finding:
    message = f"the gradient changes with {devices} ranks, and the learning rate makes up for it"
    details = ["that gives the same update with plain SGD, and would not with Adam or with clipping"]
    locations = [Location.at(record.made_at)] if record.made_at else []
    return finding("scaled-learning-rate", message, severity="note", locations=locations, details=details)


def short_forecast(schedule: events.ScheduleForecast) -> str:
    steps = phrases.count(len(schedule.rates) - 1, "step")
    return f"the scheduler made at {line(schedule.made_at)} was compared for {steps}, and then raised {schedule.error}"


def schedule_by_hand(steps: int) -> str:
    return f"the learning rate is set without a scheduler, so it was compared for {phrases.count(steps, 'step')} only"


def scaled_clip(feature: events.Feature) -> Finding:
    message = f"gradients are clipped while GradScaler still has them multiplied by {feature.detail}"
    locations = [Location.at(feature.place)] if feature.place else []
    return finding("scaled-clip", message, severity="note", locations=locations)


def _measured(float64: GradientDifference) -> str:
    if not math.isfinite(float64.size):
        return "the ranks' gradient has NaN or Inf values, but the single-process gradient on the same samples does not"
    start = f"is {float64.factor:.4g} times" if float64.factor else f"differs by {phrases.percent(float64.size)} from"
    return f"the gradient {start} the single-process one on the same samples, even in float64, so it is not rounding"


def _origin(op: events.TracedOp | None) -> list[str]:
    if op is None:
        return []
    module = f" in `{op.module}`" if op.module else ""
    found = f"they first diverge at `{op.name}`{module}"
    if op.library is None:
        return [found]
    path = op.library.file.rpartition("-packages" + os.sep)[2]
    library = path.partition(os.sep)[0].removesuffix(".py") or "Python"
    return [f"{found}, in the code of {library} and not in yours: {path}:{op.library.line}"]


def _setting_of(switch: str, cause: ScalingCause) -> list[Location]:
    for place in cause.op.stack[::-1] if cause.op else ():
        here = Location.at(place)
        for number, text in enumerate(sources.lines_of(here), 1):
            if (start := text.partition("#")[0].find(switch)) >= 0:
                return [Location(here.file, number, "change this", text, (start, start + len(switch)))]
    return []


def _layers(native: GradientDifference, float64: GradientDifference) -> list[LayerError]:
    def finite(value: float | None) -> float | None:
        return value if value is not None and math.isfinite(value) else None

    return [LayerError(name, finite(native.layers.get(name)), finite(size)) for name, size in float64.layers.items()]
