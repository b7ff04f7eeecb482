"""Finds the mean that makes a gradient depend on which samples share a micro-batch.

BatchNorm or a contrastive loss may rightly depend on that, so no other cause is reported.
"""

import math
from collections import defaultdict

import numpy as np

from instep.check.scaling.analysis import forward, graphs
from instep.check.scaling.analysis.traced_step import ScalingCause, TracedStep, place_of
from instep.check.scaling.events import TracedOp
from instep.check.scaling.launch_events import ScalingRecords
from instep.instrument import precision

_MESSAGE = (
    "the loss is a mean over each micro-batch's own count of tokens or samples, and these means are then accumulated "
    "with equal weights"
)
_FIX = "count the tokens of all the step's micro-batches, all-reduce that count, and use loss_sum * world_size / count"


def mean_when_joined(traced: TracedStep) -> ScalingCause | None:
    """The reference's micro-batches each hold those of all ranks."""
    losses = ((graph, graph.loss) for graph in traced.graphs if graph.loss and graph.loss.reference)
    cause = next((forward.mismatch(graph, loss, traced) for graph, loss in losses if not loss.fit.holds), None)
    if cause is None or cause.slug != "local-mean":
        return None
    detail = "the single process took the ranks' micro-batches together"
    return ScalingCause(cause.slug, _MESSAGE, cause.places, [detail], cause.fix or _FIX, cause.op)


def mean_when_regrouped(plain: ScalingRecords, regrouped: ScalingRecords) -> ScalingCause | None:
    """Two traces of one process, which cut the same samples into other micro-batches."""
    ops, one, other = plain.of(TracedOp), _OverMicroBatches(plain), _OverMicroBatches(regrouped)

    def changes(op: TracedOp) -> bool:
        return not math.isclose(one.total(op), other.total(op), rel_tol=precision.FLOAT64_NOISE)

    op = next((each for each in ops if each.name == "backward"), None)
    if op is None or not changes(op):
        return None
    while earlier := [
        each for each in map(ops.__getitem__, op.inputs) if each.grad and not each.shape and changes(each)
    ]:
        op = earlier[0]
    inputs = [ops[each] for each in op.inputs]
    if forward.SCALING.fullmatch(op.name):  # a sum, divided by a count that adds up to the same
        is_mean = not any(each.shape or changes(each) for each in inputs) and one.numbers(op) == other.numbers(op)
    else:
        terms = [each for each in inputs if each.grad]
        are_same = all(graphs.share_in(one.values(each), other.values(each)) == 1 for each in terms)
        is_mean = bool(forward.MEAN.fullmatch(op.name) and terms and are_same)
    detail = "the single process cut the samples into other micro-batches, as another world size does"
    return ScalingCause("local-mean", _MESSAGE, [(place_of(op), "a mean")], [detail], _FIX, op) if is_mean else None


class _OverMicroBatches:
    """What an operation gave in all the backward passes of the traced step."""

    def __init__(self, records: ScalingRecords) -> None:
        self._calls: defaultdict[tuple[str, int], list[TracedOp]] = defaultdict(list)
        for op in records.of(TracedOp):
            self._calls[op.site, op.count].append(op)

    def total(self, op: TracedOp) -> float:
        return sum(float(np.frombuffer(each.sketch).sum()) for each in self._calls[op.site, op.count])

    def numbers(self, op: TracedOp) -> float:
        return math.fsum(number for each in self._calls[op.site, op.count] for number in each.numbers)

    def values(self, op: TracedOp) -> bytes:
        """A sample of them, no longer than the longest that one call has, so that it leaves none out."""
        samples = [np.frombuffer(each.sample, np.uint32) for each in self._calls[op.site, op.count]]
        return np.unique(np.concatenate(samples))[: max(map(len, samples))].tobytes() if samples else b""
