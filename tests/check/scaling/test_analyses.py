"""The analyses of `scaling` on built records: operations matched between launches, their causes, and schedules."""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest

from instep.check.scaling import events
from instep.check.scaling.analysis import (
    NoVerdict,
    backward,
    divisors,
    forward,
    graphs,
    micro_batches,
    settings,
    wording,
)
from instep.check.scaling.analysis.traced_step import TracedStep
from instep.check.scaling.launch_events import ScalingProcess, ScalingRecords
from instep.check.scaling.layouts.events import BackwardCollective
from instep.check.scaling.question import steps_to_compare
from instep.instrument import sketches
from instep.report.places import Place

pytestmark = pytest.mark.quick

LOSSES = np.array([[1.0, 2.0, 3.0, 4.5], [5.0, 6.5, 7.0, 9.0]])  # of each sample, by rank
FIXED_BATCH = events.BatchSizes(4, 4, 8)


def at(line):
    return Place("/train.py", line)


def records(*ranks):
    return ScalingRecords(len(ranks), [ScalingProcess(rank, Path(), list(each)) for rank, each in enumerate(ranks)])


def step(backwards=1, ticks=0, **group):
    fields = dict.fromkeys(("place", "backward_at", "clipped_at", "clip_limit"))
    return events.OptimizerStep(
        **fields, is_plain_sgd=True, number=1, made_at=at(1), backwards=backwards, batches=[], inputs=0, sizes=[4],
        groups=[events.ParamGroup(group, None)], gradients={"final": []}, ticks=ticks,
    )  # fmt: skip


def chain(values, *operations):
    """A model's output and what is computed from it, one operation on each line. Each is a name and Python numbers."""
    functions = {"linear": np.asarray, "sum": np.sum, "mean": np.mean, "var": np.var, "div": np.divide}
    functions |= {"mul": np.multiply, "backward": np.asarray, "dist.all_gather": lambda x: np.concatenate(gathered)}
    ops = []
    for number, (name, *arguments) in enumerate([("linear",), *operations, ("backward",)]):
        gathered, numbers = (arguments, []) if name.startswith("dist.") else ([], arguments)
        values = np.asarray(functions[name](values, *numbers))
        op = events.TracedOp(
            name=name, site=f"{name}:{number}", count=0, backward=0, replica=0, inputs=[number - 1] * bool(number),
            stack=(at(number),), library=None, module="", made_at=None, grad=True, shape=values.shape,
            sketch=sketches.sketch(values, 32).tobytes(), sample=sketches.sample(values, 24).tobytes(),
            numbers=[float(each) for each in numbers], facts=[],
        )  # fmt: skip
        ops.append(op)
    return ops


def traced(*operations, reference=None, sizes=(), backwards=1, losses=LOSSES):
    ranks = records(*([*chain(each, *operations), step(backwards)] for each in losses))
    whole = records([*chain(np.concatenate(losses), *reference or operations), step(backwards), *sizes])
    return TracedStep(ranks, whole, 0, 1, 2)


def blamed(explain, found):
    cause = explain(found.graphs[0], found.graphs[0].loss, found)
    return cause.slug, cause.places[0][0].line


def test_an_operation_fits_if_it_is_the_ranks_joined_or_a_multiple_of_their_mean():
    fits = [traced((name,)).graphs[0].node(1).fit for name in ("linear", "mean", "sum", "var")]
    assert [(each.joined, each.factor) for each in fits] == [(True, None), (False, 1), (False, 0.5), (False, None)]


def test_a_factor_is_traced_to_the_operation_that_brought_it_in():
    assert blamed(forward.multiple, traced(("sum",), ("mul", 0.3))) == ("summed-loss", 1)
    twice = traced(("mean",), ("div", 2), reference=[("mean",), ("div", 1)])
    assert blamed(forward.multiple, twice) == ("loss-divided-twice", 2)
    times_world = traced(("mean",), ("mul", 2), reference=[("mean",), ("mul", 1)])
    assert blamed(forward.multiple, times_world) == ("gradient-scale", 2)


@pytest.mark.parametrize(("operation", "slug"), [("mean", "local-mean"), ("var", None)])
def test_only_a_mean_is_blamed_when_larger_micro_batches_change_the_gradient(operation, slug):
    losses = [LOSSES[0], LOSSES[1, :2]]
    ranks = records(*([*chain(each, (operation,), ("div", 1)), step()] for each in losses))
    joined = records([*chain(np.concatenate(losses), (operation,), ("div", 2)), step(backwards=2)])
    cause = micro_batches.mean_when_joined(TracedStep(ranks, joined, 0, 2, 2, joins_all=True))
    assert (cause and (cause.slug, cause.places[0][0].line)) == (slug and (slug, 1))


@pytest.mark.parametrize(
    ("operations", "scale", "line"),
    [
        (lambda size: [("mean",), ("div", 2)], 1, 1),
        (lambda size: [("sum",), ("div", size)], 1, 2),
        (lambda size: [("mean",), ("mul", size / 8)], 1, None),
        (lambda size: [("var",)], 1, None),
        (lambda size: [("mean",)], 2, None),  # its terms depend on the micro-batch too
    ],
)
def test_a_mean_is_found_by_cutting_the_same_samples_into_other_micro_batches(operations, scale, line):
    def cut(values, size):
        return records([op for piece in np.split(values, [size]) for op in chain(piece, *operations(len(piece)))])

    cause = micro_batches.mean_when_regrouped(cut(LOSSES.ravel(), 3), cut(scale * LOSSES.ravel(), 6))
    assert (cause and cause.places[0][0].line) == line


@pytest.mark.parametrize("facts", [["trainer-multiplies"], []])
def test_the_trainers_factor_is_named_along_with_a_ranks_own_mean(facts):
    def ops(values, factor):
        linear, mean, times, *rest = chain(values, ("mean",), ("mul", factor))
        return [linear, mean, msgspec.structs.replace(times, facts=facts), *rest, step()]

    losses = [LOSSES[0], LOSSES[1, :2]]
    found = TracedStep(records(*(ops(each, 2) for each in losses)), records(ops(np.concatenate(losses), 1)), 0, 1, 2)
    cause = forward.mismatch(found.graphs[0], found.graphs[0].loss, found)
    assert cause.slug == "local-mean"
    assert ["multiplies this loss by 2" in each for each in cause.details] == [True] * len(facts)


def test_a_statistic_of_what_was_gathered_is_not_a_ranks_own():
    gathered = ("dist.all_gather", *LOSSES), ("var",)
    found = traced(*gathered, reference=[("dist.all_gather", *LOSSES, LOSSES[0]), ("var",)])
    assert blamed(forward.mismatch, found)[0] == "gradient-differs"


def test_a_mismatch_is_traced_to_the_first_operation_that_does_not_fit():
    assert blamed(forward.mismatch, traced(("var",), ("mul", 3))) == ("local-statistic", 1)
    assert blamed(forward.mismatch, traced(("mean",), losses=[LOSSES[0], LOSSES[1, :2]])) == ("local-mean", 1)


@pytest.mark.parametrize(
    ("operations", "backwards", "sites"),
    [
        ([("sum",), ("div", 4)], 1, ["div:2"]),
        ([("sum",), ("mul", 1 / 12)], 1, ["mul:2"]),
        ([("div", 4), ("sum",)], 1, ["div:1"]),
        ([("sum",), ("div", 4), ("div", 4)], 4, ["div:2"]),
        ([("sum",), ("div", 4)], 4, []),
        ([("sum",), ("div", 3)], 1, []),
        ([("mean",), ("div", 4)], 1, []),
        ([("div", 4), ("mean",)], 1, []),
    ],
)
def test_a_division_by_the_batch_size_is_told_by_its_values(operations, backwards, sites):
    found = traced(*operations, sizes=[FIXED_BATCH], backwards=backwards)
    assert [each[:2] for each in divisors.find(found)] == [(site, 0.5) for site in sites]


FORWARD, BACKWARD = Place("/train.py", 12, "Gather.forward"), Place("/train.py", 19, "Gather.backward")


def gathering(stack, *more):
    def ops(values):
        linear, gather, *rest = chain(values, ("dist.all_gather", *LOSSES), ("mean",))
        return [linear, msgspec.structs.replace(gather, stack=stack), *rest, step(), *more]

    return TracedStep(records(*map(ops, LOSSES)), records(ops(np.concatenate(LOSSES))), 0, 1, 2)


def test_a_collective_in_a_function_of_the_users_is_blamed_on_its_backward():
    function, inside = events.CustomFunction(FORWARD, BACKWARD), (Place("/train.py", 11, "Gather.forward"), at(30))
    summed = BackwardCollective((Place("/train.py", 18, "Gather.backward"), at(3)))
    causes = [
        backward.through_collective(gathering(*each))
        for each in ([(at(30),), function], [inside, function], [inside, function, summed])
    ]
    assert [(each.slug, [place.line for place, _ in each.places]) for each in causes] == [
        ("gather-drops-gradient", [30]),
        ("gather-drops-gradient", [19, 11, 30]),
        ("gradient-differs", [18, 11, 30]),
    ]


def test_only_a_line_that_runs_in_the_backward_pass_alone_is_taken_for_a_hook():
    bucket, recomputed, hook = (BackwardCollective((at(line), at(3))) for line in (3, 30, 40))
    assert backward.own_collective(gathering((at(30),), bucket, recomputed)) is None
    assert backward.own_collective(gathering((at(30),), bucket, hook)).places[0][0].line == 40


def test_a_literal_that_is_both_the_batch_size_and_the_accumulation_gives_no_verdict():
    found = traced(("sum",), ("div", 4), sizes=[FIXED_BATCH], backwards=4)
    [divisor] = divisors.find(replace(found, literal_divisors=frozenset({("/train.py", 2, 4.0)})))
    assert "both the batch size and the number of accumulated micro-batches" in divisor.doubt


def test_a_multiple_of_the_batch_size_that_no_tensor_has_may_be_a_weight():
    [weight], [size] = (
        divisors.find(traced(("sum",), each, sizes=[FIXED_BATCH])) for each in [("mul", 1e-3), ("div", 4)]
    )
    assert "may be a weight" in weight.doubt and not size.doubt


def test_a_weight_on_a_sum_that_is_averaged_later_is_no_batch_size():
    weighted = ("sum",), ("mul", 1e-3)
    assert not divisors.find(traced(*weighted, ("div", 4), reference=[*weighted, ("div", 8)], sizes=[FIXED_BATCH]))


def test_a_sum_that_is_scaled_on_a_line_that_reads_the_batch_size_is_not_blamed():
    found = traced(("sum",), ("div", 3), sizes=[FIXED_BATCH])
    with pytest.raises(NoVerdict, match="batch size as a constant"):
        blamed(forward.multiple, replace(found, batch_size_lines=frozenset({("/train.py", 2)})))


@pytest.mark.parametrize(("offset", "factor", "expected"), [(0, 0, True), (1, 0, False), (0, 1, False)])
def test_the_swap_control_allows_for_the_order_of_a_gather_and_for_nothing_else(offset, factor, expected):
    def launch(batches):
        inputs = [batch + offset * rank for rank, batch in enumerate(batches)]
        gather = "dist.all_gather", *inputs
        return records(*(chain(each, gather, ("mul", 1 + factor * rank)) for rank, each in enumerate(inputs)))

    assert graphs.differ_only_by_gathering(launch(LOSSES), launch(LOSSES[::-1]), 1) is expected


def scheduled(length, calls=1, sizes=()):
    """A launch whose rate falls to zero over `length` ticks, with `calls` of them in each step."""
    rates = [max(0.0, 1 - tick / length) for tick in range(400)]
    steps = [step(ticks=calls * number, lr=rates[calls * number]) for number in range(8)]
    return records([*steps, events.ScheduleForecast(at(2), at(3), 7 * calls, rates), *sizes])


@pytest.mark.parametrize(
    ("ranks", "sizes", "counts_batches", "expected"),
    [
        (scheduled(100), (), False, []),
        (scheduled(200, calls=2), (), False, []),
        (scheduled(50), (), False, [("error", 2)]),
        (scheduled(50), [FIXED_BATCH], False, []),
        (scheduled(200), [FIXED_BATCH], False, [("error", 2)]),
        (scheduled(100, calls=2), [FIXED_BATCH], False, [("error", 3)]),
        (scheduled(100, calls=2), [FIXED_BATCH], True, [("note", 2)]),
    ],
)
def test_a_schedules_speed(ranks, sizes, counts_batches, expected):
    found = settings.findings(ranks, scheduled(100, sizes=sizes), 8, 2, counts_batches)
    assert {each.slug for each in found} <= {"schedule-speed"}
    assert [(each.severity, each.locations[0].line) for each in found] == expected


@pytest.mark.parametrize(
    ("later", "severity"),
    [
        (lambda tick: 1.0, "note"),
        (lambda tick: 0.0, "note"),
        (lambda tick: 1.0 - tick % 2, "note"),
        (lambda tick: 50 / tick, "error"),
    ],
)
@pytest.mark.parametrize("growth", [FIXED_BATCH, events.Feature("batch-size-override", None)])
def test_a_schedule_that_only_warms_up_too_fast_is_a_note(later, severity, growth):
    rates = [tick / 50 if tick <= 50 else later(tick) for tick in range(400)]

    def launch(calls, *sizes):
        steps = [step(ticks=calls * number, lr=rates[calls * number]) for number in range(8)]
        return records([*steps, events.ScheduleForecast(at(2), at(3), 7 * calls, rates), *sizes])

    found = settings.findings(launch(2), launch(1, growth), 8, 2)
    assert [(each.slug, each.severity) for each in found] == [("schedule-speed", severity)]


@pytest.mark.parametrize(("sizes", "severity"), [((), "error"), ([FIXED_BATCH], "note")])
def test_a_setting_that_differs_may_be_meant_for_a_larger_global_batch(sizes, severity):
    ranks, reference = records([step(lr=0.2, weight_decay=0.05)]), records([step(lr=0.1, weight_decay=0.1), *sizes])
    found = {each.slug: each.severity for each in settings.findings(ranks, reference, 1, 2)}
    assert found == {"setting-differs": severity, "scaled-learning-rate": "note"}


def test_only_plain_sgd_makes_up_for_a_smaller_gradient():
    ours, theirs = step(lr=0.2, weight_decay=0), step(lr=0.1, weight_decay=0)
    assert settings.compensates(ours, theirs, 0.5) and not settings.compensates(ours, theirs, 0.25)
    assert not settings.compensates(msgspec.structs.replace(ours, is_plain_sgd=False), theirs, 0.5)


def test_a_forecast_that_failed_says_how_far_it_went():
    text = wording.short_forecast(events.ScheduleForecast(at(2), None, 1, [1.0] * 13, "IndexError()"))
    assert "train.py:2" in text and "12 steps" in text and "IndexError" in text


@pytest.mark.parametrize(
    ("taken", "work_of_a_pass", "passes", "optimizer_bytes", "expected"),
    [
        (100, 10**6, 100, [1000], 32),
        (10, 10**6, 10, [1000], 10),
        (100, 19 * 10**8, 100, [1000], 10),
        (100, 19 * 10**8, 200, [1000], 5),
        (100, 10**12, 100, [1000, 2000], 4),
        (6, 10**6, 6, [100 << 20], 2),
    ],
)
def test_the_number_of_steps_follows_from_counts(taken, work_of_a_pass, passes, optimizer_bytes, expected):
    work = [work_of_a_pass * (number + 1) for number in range(passes)]
    assert steps_to_compare(taken, work, optimizer_bytes) == expected
