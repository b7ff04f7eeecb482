"""Compares the optimizers' learning rates, their schedules, and their other settings."""

import math

import numpy as np

from instep.check.scaling import events
from instep.check.scaling.analysis.traced_step import batch_growth_of
from instep.check.scaling.launch_events import ScalingRecords
from instep.report import Finding, Location
from instep.report.catalogue import finding
from instep.report.places import Place

Pair = tuple[events.OptimizerStep, events.OptimizerStep]  # on the first rank, and in the reference

_ACCELERATE_FIX = (
    "a scheduler that Accelerate has prepared advances once for each process: "
    "multiply {} by accelerator.num_processes, or do not prepare it"
)
_VISIBLE = 0.02  # of the peak rate, on average; rounding an epoch's length moves a schedule by less
_SAME_COURSE = 1e-6  # of the peak rate; interpolation rounds by less
_CLEARLY_CLOSER = 4  # another speed must fit this many times better than the same speed, to be the explanation
_SEVERAL_CALLS = 1.5  # scheduler steps on a rank for each one of the reference: nearer to two than to one
_SAME_SETTING = 1e-6  # a setting may have been through float32


def may_differ(ranks: ScalingRecords, reference: ScalingRecords, steps: int) -> bool:
    """Whether the schedules need a closer look, with the real lengths of the loaders."""
    pairs = _pairs(ranks, reference, steps)
    if any(ours.ticks != theirs.ticks for ours, theirs in pairs):
        return True
    read = {each.loader for each in ranks.of(events.RecordedPass, 0)}
    hidden = any(each.shown != each.true and each.loader not in read for each in ranks.of(events.LoaderLength, 0))
    ratios = ({_ratio(ours, theirs, "lr") for ours, theirs in own} - {None} for own in _by_optimizer(pairs))
    return (hidden and any(ours.ticks > 0 for ours, _ in pairs)) or any(len(each) > 1 for each in ratios)


def is_scheduled(ranks: ScalingRecords, steps: int) -> bool:
    """Whether a learning rate changes, by a scheduler or by hand."""
    records = [each[0] for each in ranks.steps[:steps]]
    rates = {(each.number, each.groups[0].settings.get("lr")) for each in records}
    return records[-1].ticks > 0 or len(rates) > len({each.number for each in records})


def has_epochs_alike(ranks: ScalingRecords, reference: ScalingRecords) -> bool:
    """False where each rank makes a dataset of its own, which one process then has too little of."""
    theirs = {each.name: each.length for each in reference.of(events.RecordedPass)}
    fed = {key.loader for each in ranks.steps for key in each[0].batches}
    first = next((each for each in ranks.of(events.RecordedPass, 0) if each.loader in fed), None)
    return bool(first and first.length and abs(first.length - (theirs.get(first.name) or -1)) <= 1)


def findings(
    ranks: ScalingRecords, reference: ScalingRecords, steps: int, devices: int, counts_batches: bool = False
) -> list[Finding]:
    """`counts_batches`: the script divides a length by its batch size, which in the reference was a rank's."""
    found = []
    schedules = list(zip(ranks.of(events.ScheduleForecast, 0), reference.of(events.ScheduleForecast), strict=False))
    for ours, theirs in schedules:
        found += _schedule(ours, theirs, ranks, reference, devices, counts_batches)
    for pairs in _by_optimizer(_pairs(ranks, reference, steps)):
        rates = [[step.groups[0].settings.get("lr", 0.0) for step in side] for side in zip(*pairs, strict=True)]
        has_scheduler = pairs[-1][0].ticks != 0 or pairs[-1][1].ticks != 0
        varies = len({_ratio(*pair, "lr") for pair in pairs} - {None}) > 1
        if varies and not has_scheduler:
            place = next((step.groups[0].set_at for step, _ in pairs[::-1] if step.groups[0].set_at), pairs[0][0].place)
            by_hand = [events.ScheduleForecast(None, place, len(side), side) for side in rates]
            found += _schedule(by_hand[0], by_hand[1], ranks, reference, devices, counts_batches)
        last = pairs[-1]
        is_faster = last[0].ticks != last[1].ticks and _ratio(*last, "initial_lr") == 1
        if is_faster and not varies and schedules and not found and (ratio := _ratio(*last, "lr") or 1) > 1:
            found.append(_fast_warm_up(ratio, schedules[0][0], devices))
        found += _constants(pairs, _batch_grows(reference), devices, with_rate=not varies)
    return list({(each.slug, each.message): each for each in found}.values())


def compensates(ours: events.OptimizerStep, theirs: events.OptimizerStep, factor: float | None) -> bool:
    """Plain SGD takes the same step with a gradient N times smaller and a learning rate N times larger."""
    if (
        factor is None
        or not ours.is_plain_sgd
        or "unclipped" in ours.gradients
        or len(ours.groups) != len(theirs.groups)
    ):
        return False
    return all(
        math.isclose(one.settings["lr"] * factor, other.settings["lr"], rel_tol=_SAME_SETTING)
        and math.isclose(one.settings["weight_decay"], other.settings["weight_decay"] * factor, rel_tol=_SAME_SETTING)
        for one, other in zip(ours.groups, theirs.groups, strict=True)
    )


def _batch_grows(reference: ScalingRecords) -> bool:
    """Whether each rank keeps its batch, so that the global batch grows with their number."""
    return batch_growth_of(reference) is not None


def _pairs(ranks: ScalingRecords, reference: ScalingRecords, steps: int) -> list[Pair]:
    return [(ours[0], theirs[0]) for ours, theirs in zip(ranks.steps[:steps], reference.steps, strict=False)]


def _by_optimizer(pairs: list[Pair]) -> list[list[Pair]]:
    groups: dict[object, list[Pair]] = {}
    for pair in pairs:
        groups.setdefault(pair[0].number, []).append(pair)
    return list(groups.values())


def _ratio(ours: events.OptimizerStep, theirs: events.OptimizerStep, name: str, group: int = 0) -> float | None:
    """Rounded, so that equal ratios are equal. None where both are zero."""
    one, other = (
        step.groups[group].settings.get(name, 0.0) if group < len(step.groups) else 0.0 for step in (ours, theirs)
    )
    return None if one == other == 0 else float(f"{one / other:.5g}") if other else math.inf


def _constants(pairs: list[Pair], batch_grows: bool, devices: int, with_rate: bool) -> list[Finding]:
    found = {}
    for number, (ours, theirs) in enumerate(pairs):
        for index, (one, other) in enumerate(zip(ours.groups, theirs.groups, strict=False)):
            # A scheduler may move the momentum too, so only a rate is judged after the first step.
            for name in one.settings.keys() & other.settings.keys() & ({"lr"} if number else one.settings.keys()):
                if _ratio(ours, theirs, name, index) in (None, 1) or name in found or ("lr" in name and not with_rate):
                    continue
                # Rates at different points of a schedule are that schedule's matter.
                if (name == "lr" and ours.ticks == theirs.ticks) or "lr" not in name:
                    found[name] = _constant(name, one.settings[name], other.settings[name], ours, batch_grows, devices)
    return list(found.values())


def _constant(
    name: str, ours: float, theirs: float, step: events.OptimizerStep, batch_grows: bool, devices: int
) -> Finding:
    message = f"`{name}` is {ours:.4g} on {devices} ranks and {theirs:.4g} on one process"
    where = _locations((step.made_at, ""))
    if name == "lr":
        return finding("scaled-learning-rate", message, severity="note", locations=where)
    details = ["the global batch grows with the number of ranks too, so this may be intended"] if batch_grows else []
    return finding(
        "setting-differs", message, severity="note" if batch_grows else "error", locations=where, details=details
    )


def _schedule(
    ours: events.ScheduleForecast,
    theirs: events.ScheduleForecast,
    ranks: ScalingRecords,
    reference: ScalingRecords,
    devices: int,
    counts_batches: bool,
) -> list[Finding]:
    calls = ours.ticks / theirs.ticks
    one, other = np.array(ours.rates), np.array(theirs.rates)
    distances = {
        speed: _distance(one, other, calls, speed) for speed in (devices**power for power in (0, 1, -1, 2, -2))
    }
    speed = min(distances, key=lambda each: distances[each])
    if not _SAME_COURSE < distances[1] < math.inf:
        return []
    batch_grows = _batch_grows(reference)
    if speed == 1 or distances[speed] > distances[1] / _CLEARLY_CLOSER:
        if distances[1] < _VISIBLE or batch_grows:
            return []
        message = f"the learning-rate schedule is different on {devices} ranks than on one process"
        where = _locations((ours.made_at, ""), (ours.stepped_at, ""))
        return [finding("schedule-speed", message, severity="note", locations=where)]
    # Where each rank keeps its batch, N ranks have N times fewer steps, and a schedule should shrink with them.
    if batch_grows and speed == devices and calls < _SEVERAL_CALLS:
        return []
    keeps_batch = batch_grows or reference.feature("batch-size-override")  # the override hides that the batch grows
    if keeps_batch and speed == devices and calls >= _SEVERAL_CALLS and _only_warms_up_alike(one, other):
        return [_fast_warm_up(speed, ours, devices)]
    if batch_grows and speed == devices and counts_batches:
        message = f"the learning-rate schedule advances {calls:.0f} times a step on {devices} ranks"
        detail = "that is right if its length was counted in batches of one rank over the whole dataset, as it may be"
        where = _locations((ours.made_at, "its length is set here"), (ours.stepped_at, ""))
        return [finding("schedule-speed", message, severity="note", locations=where, details=[detail])]
    pace = f"{speed:g} times too fast" if speed > 1 else f"{1 / speed:g} times too slowly"
    details, fix = [], {}
    places = [(ours.made_at, "its length is set here"), (ours.stepped_at, "")]
    if calls >= _SEVERAL_CALLS:
        places = [(ours.stepped_at, f"advances it {calls:.0f} times"), (ours.made_at, "")]
        fix = {"fix": _ACCELERATE_FIX.format("its lengths")}
    step = _first_divergence(ranks, reference)
    if step is not None:
        rates = [run.steps[step][0].groups[0].settings["lr"] for run in (ranks, reference)]
        details = [f"at step {step} it gives {rates[0]:.4g}, where one process has {rates[1]:.4g}"]
    message = f"the learning-rate schedule runs {pace} on {devices} ranks"
    return [finding("schedule-speed", message, step=step, locations=_locations(*places), details=details, **fix)]


def _only_warms_up_alike(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Tick for tick: the ranks' schedule was lengthened for them, all but its warm-up, or it shows no decay."""
    end, peak = min(len(ours), len(theirs)) - 1, theirs.argmax()
    # A job that ends within its warm-up has no decay: the rate falls in one tick, and a cosine then rises again.
    later = theirs[peak + 1 :]
    decays = len(later) > 0 and later[0] > later.min()
    return bool(ours.argmax() == peak > 0 and (ours[end] > theirs[end] or not decays))


def _fast_warm_up(speed: float, schedule: events.ScheduleForecast, devices: int) -> Finding:
    """A note, as it takes the same number of samples where each rank keeps its batch."""
    message = f"the learning rate warms up {speed:g} times as fast on {devices} ranks as on one process"
    where = _locations((schedule.made_at, "its length is set here"), (schedule.stepped_at, ""))
    fix = _ACCELERATE_FIX.format("its warm-up steps")
    return finding("schedule-speed", message, severity="note", locations=where, fix=fix)


def _distance(ours: np.ndarray, theirs: np.ndarray, calls: float, speed: float) -> float:
    """Between the ranks' rates and the reference's run `speed` times as fast, whatever their overall scale."""
    times = np.arange(min((len(ours) - 1) / calls, _end_of(theirs) / speed) + 1e-9)
    if len(times) < 2:
        return math.inf
    one = np.interp(times * calls, np.arange(len(ours)), ours)
    # A warm-up may count its steps from zero or from one.
    others = [np.interp(times * speed + lead, np.arange(len(theirs)), theirs) for lead in {0, speed - 1}]
    scales = {1.0, _peak_ratio(ours, theirs), ours[0] / theirs[0] if ours[0] and theirs[0] else 1.0}
    scaled = (scale * other for scale in scales for other in others)
    return min(float(np.abs(one - other).mean() / (max(one.max(), other.max()) or 1)) for other in scaled)


def _end_of(rates: np.ndarray) -> int:
    """Where a schedule stops changing, or has fallen and rises again, as a cosine does once the job is over."""
    slopes = np.diff(rates)
    falls, changes = np.flatnonzero(slopes < 0), np.flatnonzero(slopes)
    if len(falls) and len(rises := np.flatnonzero(slopes[falls[0] :] > 0)):
        return falls[0] + rises[0]
    return min(changes[-1] + 2, len(slopes)) if len(changes) else len(slopes)


def _peak_ratio(ours: np.ndarray, theirs: np.ndarray) -> float:
    """A warm-up that is still rising shows no peak, and twice the pace then looks like twice the rate."""
    peaked = all(side.argmax() < len(side) - 1 for side in (ours, theirs))
    return ours.max() / theirs.max() if peaked and ours.any() and theirs.any() else 1.0


def _first_divergence(ranks: ScalingRecords, reference: ScalingRecords) -> int | None:
    ratios = [_ratio(*pair, "lr") for pair in _pairs(ranks, reference, len(ranks.steps))]
    usual = 1.0 if ratios[0] is None else ratios[0]
    return next((number for number, ratio in enumerate(ratios) if ratio not in (None, usual)), None)


def _locations(*places: tuple[Place | None, str]) -> list[Location]:
    return [Location.at(place, note) for place, note in places if place]
