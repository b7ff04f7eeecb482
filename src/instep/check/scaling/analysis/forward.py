"""Causes in the forward pass, where the ranks' losses do not average to the reference's."""

import math
import re

import numpy as np

from instep.check.scaling import events
from instep.check.scaling.analysis import NoVerdict
from instep.check.scaling.analysis.graphs import GATHER, MatchedGraph, MatchedOp
from instep.check.scaling.analysis.traced_step import ScalingCause, TracedStep, place_of
from instep.report.places import line

MEAN = re.compile(r"(nan)?mean|.*_loss|.*cross_entropy.*|kl_div")
SCALING = re.compile(r"_*[ri]?(mul|multiply|(true_?)?div(ide)?)_*")
_STATISTIC = re.compile(
    r"(std|var)(_mean)?|a?m(ax|in)|(nan)?(median|quantile|mean)|.*norm|logsumexp|cov|corrcoef|(log_)?softmax"
)
_COUNTING = re.compile(
    r"sum|count_nonzero|clamp.*|clip|max(imum)?|_*r?(add|mul|(true)?div)_*|reciprocal|float|double|to|type.*"
)
_MIXING = {"flip", "roll", "flipud"}
_ROUNDING = 1e-9  # of a quotient that is a whole number
_COMMON_CONSTANT = 2  # a batch size up to this is among a call's numbers by chance, as an exponent or an axis
_RANKS_LISTED = 4  # in a note, which must fit on a line


def mismatch(graph: MatchedGraph, loss: MatchedOp, traced: TracedStep) -> ScalingCause:
    """The loss is no multiple of the reference's: find the operation whose inputs fit and whose result does not."""
    node = _first_mismatch(graph, loss)
    known = (
        _batch_norm,
        _unshifted_labels,
        _negatives,
        _refuse_unfair_reference,
        _own_count,
        _summed_term,
        _statistic,
        _from_python,
    )
    for recognise in known:
        if cause := recognise(graph, node, traced):
            cause.op = cause.op or node.op
            return cause
    return _unknown(graph, node, traced)


def multiple(graph: MatchedGraph, loss: MatchedOp, traced: TracedStep) -> ScalingCause:
    """The loss is off by a factor: find the operation that brought it in."""
    chain = [loss]
    while same := [each for each in graph.inputs(chain[-1]) if each.op.grad and each.fit.factor == loss.fit.factor]:
        chain.append(same[0])
    origin, unit, devices = chain[-1], traced.unit, traced.devices
    factor = (loss.fit.factor or 1) / traced.micro_batches
    if loss.fit.factor == 1:
        message = "the loss is not divided by the number of accumulated micro-batches, which depends on the world size"
        scalings = [each for each in chain if scales(each) and each.op.numbers]
        places = [(place_of(each.op), "the same on any number of ranks") for each in scalings[:1]]
        fix = "divide the loss by the number of micro-batches that this rank accumulates"
        return ScalingCause("gradient-scale", message, [*places, (place_of(loss.op), "accumulated")], fix=fix)
    if factor > 1 and "trainer-multiplies" in origin.op.facts:
        return _multiplied_by_trainer(origin.op, factor, traced)
    if factor > 1:
        message = f"the loss is multiplied by {factor:g} on {devices} {unit}s, and their average keeps that factor"
        return ScalingCause("gradient-scale", message, [(place_of(origin.op), "")], op=origin.op)
    size = sum(sum(step.sizes[:1]) for step in traced.ours)
    global_ones = [each for each in chain if _divides_by_all(graph, each, size)]
    if divided := next(iter([origin] if scales(origin) or origin is loss else global_ones), None):
        message = f"the loss is divided for all {unit}s here, and their gradients are then averaged as well"
        return ScalingCause("loss-divided-twice", message, [(place_of(divided.op), "")], op=divided.op)
    for each in chain if traced.batch_growth else ():
        if scales(each) and each.op.numbers and traced.reads_batch_size(each.op):
            raise _constant_batch(each.op)
    return _summed(origin, traced)


def _multiplied_by_trainer(op: events.TracedOp, factor: float, traced: TracedStep) -> ScalingCause:
    message = f"the Trainer multiplies the loss by {factor:g} on {traced.devices} {traced.unit}s"
    why = (
        "it expects a loss that was divided by `num_items_in_batch`, the count over all ranks, "
        "but this one is a mean over one rank's batch, as a sequence classifier's is"
    )
    fix = "set average_tokens_across_devices=False in TrainingArguments"
    return ScalingCause("gradient-scale", message, [(place_of(op), "")], [why], fix, op)


def differing_weights(traced: TracedStep) -> dict[str, float]:
    """By site, a fraction that all ranks multiply or divide by, where the reference has another."""
    found = {}
    for graph in traced.graphs if traced.batch_growth else ():
        for node in graph.ancestors(graph.loss) if graph.loss else ():
            if not (scales(node) and node.reference and len(node.op.numbers) == 1):
                continue
            if _follows_all_reduce(graph, node):
                break
            numbers = {*node.op.numbers, *node.reference.numbers}
            is_shared = all(peer.numbers == node.op.numbers for peer in node.peers)
            if is_shared and len(numbers) > 1 and not all(each.is_integer() for each in numbers):
                found[node.op.site] = node.op.numbers[0]
    return found


def _first_mismatch(graph: MatchedGraph, node: MatchedOp) -> MatchedOp:
    while wrong := [each for each in graph.inputs(node) if not each.fit.holds]:
        if scales(node) and all(_is_count(graph, each) for each in wrong):
            break
        node = min(wrong, key=lambda each: each.number)
    return node


def _unshifted_labels(graph: MatchedGraph, node: MatchedOp, traced: TracedStep) -> ScalingCause | None:
    if node.op.name not in ("cross_entropy", "nll_loss"):
        return None
    gathers = any(each.op.name.startswith(GATHER) for each in graph.ancestors(node))
    for labels in graph.inputs(node) if gathers else ():
        counts = [each for each in (*graph.ancestors(labels), labels) if each.op.name == "arange"]
        is_local = labels.reference and labels.op.shape != labels.reference.shape and not labels.op.sample
        if counts and is_local and len(labels.peers) > 1 and _is_same_on_all_ranks(labels):
            message = "every rank's labels count from zero, though its scores are against the samples of all ranks"
            return ScalingCause(
                "unshifted-labels",
                message,
                [(place_of(counts[0].op), "the same on all ranks"), (place_of(node.op), "")],
            )
    return None


def _batch_norm(graph: MatchedGraph, node: MatchedOp, traced: TracedStep) -> ScalingCause | None:
    if "batch_norm" not in node.op.name:
        return None
    name = (node.reference or node.op).module or "BatchNorm"
    message = f"`{name}` normalises with the statistics of each {traced.unit}'s own part of the batch"
    made_at = (node.reference or node.op).made_at
    is_own_line = made_at and "Norm" in made_at.source
    places = [(made_at if is_own_line else None, "made here"), (place_of(node.op), "run here")]
    fix = ""
    if traced.unit == "replica":
        fix = "DataParallel cannot share statistics: use GroupNorm, or DistributedDataParallel with SyncBatchNorm"
    return ScalingCause("per-rank-batchnorm", message, places, fix=fix)


def _negatives(graph: MatchedGraph, node: MatchedOp, traced: TracedStep) -> ScalingCause | None:
    for each in (*graph.ancestors(node), node):
        if each.reference and each.op.grad and len(each.peers) > 1 and _growing_axes(each) >= 2:
            message = f"each sample is compared only with those on its own {traced.unit}"
            note = f"{_shape(each.op)} on a {traced.unit}, {_shape(each.reference)} on one process"
            return ScalingCause(
                "local-negatives", message, [(place_of(each.op), note), (place_of(node.op), "")], op=each.op
            )
    return None


def _refuse_unfair_reference(graph: MatchedGraph, node: MatchedOp, traced: TracedStep) -> None:
    for each in graph.ancestors(node):
        along_batch = 0 in each.op.numbers or each.op.name == "flipud"
        if each.op.name in _MIXING and along_batch and not each.op.grad:
            raise NoVerdict(
                f"{line(place_of(each.op))} pairs each sample with another of its rank's batch, as mixup does"
            )
    sizes, theirs = traced.batch_growth, node.reference.numbers if node.reference else []
    if sizes and sizes.rank > _COMMON_CONSTANT and sizes.rank in node.op.numbers and sizes.own in theirs:
        raise _constant_batch(node.op)
    if sizes and _is_cut_to_a_ranks_batch(graph, node, sizes):
        raise _constant_batch(node.op)


def _is_cut_to_a_ranks_batch(graph: MatchedGraph, node: MatchedOp, sizes: events.BatchSizes) -> bool:
    """As by `out[:32]`, which gives a rank all its samples, and the reference only those of the first rank."""
    whole = (each.reference.shape[:1] for each in graph.inputs(node) if each.reference and each.fit.joined)
    theirs = node.reference.lengths if node.reference else ()
    is_cut = sizes.rank in node.op.lengths and sizes.own in theirs and sizes.joined not in theirs
    return is_cut and (sizes.joined,) in whole


def _own_count(graph: MatchedGraph, node: MatchedOp, traced: TracedStep) -> ScalingCause | None:
    op, unit, inputs = node.op, traced.unit, graph.inputs(node)
    if scales(node):
        counts = [each for each in inputs if _is_count(graph, each) and not each.fit.equal]
        numbers = [_value(peer) for peer in counts[-1].peers] if counts else [divisor_of(peer) for peer in node.peers]
        if len(set(numbers)) < 2 or not any(each.op.grad or each.fit.joined for each in inputs):
            return None
        note = "divided by " + ", ".join(
            f"{number:.4g} on {unit} {index}" for index, number in enumerate(numbers[:_RANKS_LISTED])
        )
    elif MEAN.fullmatch(op.name) and not op.shape and op.grad:
        counts_itself = op.name in ("cross_entropy", "nll_loss")
        if not counts_itself and all(_is_evenly_split(each) for each in inputs):
            return None
        note = f"divided by the sum of this {unit}'s class weights" if "weighted" in op.facts else "a mean"
    else:
        return None
    what = "class weights" if "weighted" in op.facts else "count of tokens or samples"
    message = f"each {unit} takes the mean over its own {what}, and these means are then averaged with equal weights"
    fix = ""
    if "trainer-local-tokens" in op.facts:
        fix = "set average_tokens_across_devices=True in TrainingArguments"
    elif unit == "replica":
        fix = "return the summed loss and the count from each replica, and divide after the gather"
    return ScalingCause("local-mean", message, [(place_of(op), note)], _trainers_factor(graph, node), fix)


def _trainers_factor(graph: MatchedGraph, mean: MatchedOp) -> list[str]:
    """A model that is given `num_items_in_batch` and takes its own mean gets this on top, which is the larger error."""
    for each in graph.ancestors(graph.loss) if graph.loss else ():
        factor = max(each.op.numbers, default=1)
        if "trainer-multiplies" in each.op.facts and factor > 1 and mean in graph.ancestors(each):
            return [f"the Trainer then multiplies this loss by {factor:g}, as it expects a mean over all ranks' tokens"]
    return []


def _summed_term(graph: MatchedGraph, node: MatchedOp, traced: TracedStep) -> ScalingCause | None:
    terms = [each for each in graph.inputs(node) if each.op.grad]
    if not re.fullmatch(r"_*[ri]?(add|sub)_*|sum|stack", node.op.name) or any(each.fit.joined for each in terms):
        return None
    if len({each.fit.factor for each in terms}) < 2:
        return None
    return multiple(graph, next(each for each in terms if each.fit.factor != 1), traced)


def _statistic(graph: MatchedGraph, node: MatchedOp, traced: TracedStep) -> ScalingCause | None:
    inputs = graph.inputs(node)
    pooled = [each for each in inputs if each.fit.is_pooled]
    reduces = (node.reference and node.op.shape == node.reference.shape) or "softmax" in node.op.name
    is_global = _is_same_on_all_ranks(node) and any(each.op.name.startswith(GATHER) for each in graph.ancestors(node))
    if _STATISTIC.fullmatch(node.op.name) and reduces and not is_global and any(each.fit.joined for each in inputs):
        pooled = [node]
    if not pooled or (scales(node) and len(inputs) == 1):
        return None
    source = pooled[0]
    while earlier := [each for each in graph.inputs(source) if each.fit.is_pooled]:
        source = earlier[0]
    message = f"the loss depends on a statistic (`{source.op.name}`) of each {traced.unit}'s own part of the batch"
    places = [(place_of(source.op), f"over one {traced.unit}'s samples"), (place_of(node.op), "used here")]
    return ScalingCause("local-statistic", message, places, op=source.op)


def _from_python(graph: MatchedGraph, node: MatchedOp, traced: TracedStep) -> ScalingCause | None:
    """Such as class weights from counts. A loader's samples were replayed, so the number can only come from those."""
    if not traced.ours[0].batches or traced.reference.of(events.AssumedJoin):
        return None
    for each in (*graph.ancestors(node), node):
        op, unit = each.op, traced.unit
        is_pooled = each.reference and op.shape == each.reference.shape and not each.fit.equal
        if op.name in ("tensor", "as_tensor", "new_tensor") and not op.inputs and is_pooled and each.fit.factor is None:
            message = f"the loss depends on a number that each {unit} computes from its own part of the batch"
            return ScalingCause("local-statistic", message, [(place_of(op), f"differs between the {unit}s")], op=op)
    return None


def _unknown(graph: MatchedGraph, node: MatchedOp, traced: TracedStep) -> ScalingCause:
    op, unit = node.op, traced.unit
    if assumed := traced.reference.of(events.AssumedJoin):
        raise NoVerdict(
            f"the results diverge at {line(place_of(op))}, "
            f"perhaps because at {line(assumed[0].place)} {assumed[0].what}"
        )
    if not op.grad:
        raise NoVerdict(
            f"{line(place_of(op))} gives one process different data than the {unit}s had, and cannot be replayed"
        )
    message = f"`{op.name}` gives different results on {traced.devices} {unit}s than on one process"
    cause = ScalingCause("gradient-differs", message, [(place_of(op), "its inputs are still the same")], op=op)
    if any(each.reference and _is_padded(each) for each in (node, *graph.inputs(node))):
        cause.details.append(
            f"the {unit}s pad their batches to different lengths, and this result depends on the padding"
        )
        cause.fix = "mask or pack the padding, so that a sample's result does not depend on the others in its batch"
    return cause


def _summed(node: MatchedOp, traced: TracedStep) -> ScalingCause:
    message = f"the loss is summed over each {traced.unit}'s samples, and their gradients are then averaged"
    return ScalingCause("summed-loss", message, [(place_of(node.op), "a sum")], op=node.op)


def _constant_batch(op: events.TracedOp) -> NoVerdict:
    return NoVerdict(
        f"{line(place_of(op))} uses a rank's batch size as a constant, so one process cannot take all samples"
    )


def scales(node: MatchedOp) -> bool:
    return bool(SCALING.fullmatch(node.op.name))


def divisor_of(op: events.TracedOp) -> float:
    number = op.numbers[0] if op.numbers else 0.0
    return 1 / number if number and "mul" in op.name else number


def is_multiple(number: float, size: int) -> bool:
    return size <= number < math.inf and abs(number / size - round(number / size)) < _ROUNDING


def _divides_by_all(graph: MatchedGraph, node: MatchedOp, size: int) -> bool:
    if not scales(node):
        return False
    shared = any(not each.op.grad and each.fit.equal for each in graph.inputs(node))
    counts = (each for each in map(graph.node, node.op.inputs) if not each.op.grad)
    gathered = any(each.op.name.startswith(GATHER) for count in counts for each in graph.ancestors(count))
    reduced = any(each.op.name == "dist.all_reduce" for each in graph.ancestors(node))
    same = node.reference is not None and node.reference.numbers == node.op.numbers
    # A framework divides by its number of accumulated batches, and may have reduced a logged value before that.
    may_be_count = node.op.library is None and divisor_of(node.op) != 1 and _follows_all_reduce(graph, node)
    is_number_of_all = may_be_count or (size > 0 and is_multiple(divisor_of(node.op), size))
    return (shared and reduced) or gathered or (same and bool(node.op.numbers) and is_number_of_all)


def _follows_all_reduce(graph: MatchedGraph, node: MatchedOp) -> bool:
    """A Python number among its arguments may then be a count over all ranks."""
    return any(op.name == "dist.all_reduce" for op in graph.ops[: node.number])


def _is_count(graph: MatchedGraph, node: MatchedOp) -> bool:
    """A number without a gradient that comes from a sum, perhaps with a floor or an epsilon."""
    if node.op.grad or math.prod(node.op.shape) != 1 or not _COUNTING.fullmatch(node.op.name):
        return False
    if node.op.name in ("sum", "count_nonzero"):
        return all(each.fit.holds for each in graph.inputs(node))
    return any(_is_count(graph, each) for each in graph.inputs(node))


def _value(op: events.TracedOp) -> float:
    return float(np.frombuffer(op.sketch)[0])


def _is_same_on_all_ranks(node: MatchedOp) -> bool:
    return len({peer.sketch for peer in node.peers}) == 1


def _is_evenly_split(node: MatchedOp) -> bool:
    sizes = [math.prod(peer.shape) for peer in node.peers]
    return (
        node.reference is not None
        and len(set(sizes)) == 1
        and math.prod(node.reference.shape) in (sum(sizes), sizes[0])
    )


def _extents(node: MatchedOp) -> list[tuple[int, list[int]]]:
    """For each axis, its size in the reference and on each rank."""
    whole = node.reference.shape if node.reference else ()
    if any(len(peer.shape) != len(whole) for peer in node.peers):
        return []
    return [(size, [peer.shape[axis] for peer in node.peers]) for axis, size in enumerate(whole)]


def _growing_axes(node: MatchedOp) -> int:
    return sum(sum(parts) == size > max(parts) for size, parts in _extents(node))


def _is_padded(node: MatchedOp) -> bool:
    return any(max(parts) == size > min(parts) > 0 for size, parts in _extents(node))


def _shape(op: events.TracedOp) -> str:
    return "x".join(map(str, op.shape))
