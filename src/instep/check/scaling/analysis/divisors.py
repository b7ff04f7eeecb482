"""Sums over a fixed batch that are divided by a constant. If that is its size, one process needs a larger one."""

import math
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from instep.check.scaling import events
from instep.check.scaling.analysis.forward import divisor_of, is_multiple, scales
from instep.check.scaling.analysis.graphs import MatchedGraph, MatchedOp
from instep.check.scaling.analysis.traced_step import TracedStep, place_of
from instep.report.places import line


class ConstantDivisor(NamedTuple):
    site: str
    factor: float  # by which the reference's result is to be multiplied
    doubt: str  # why it may be no batch size, so that to correct it may hide a summed loss


def find(traced: TracedStep) -> list[ConstantDivisor]:
    if not (sizes := traced.batch_growth) or not sizes.rank or not sizes.own:
        return []
    found: dict[str, ConstantDivisor] = {}
    for graph in traced.graphs:
        nodes = graph.ancestors(graph.loss) if graph.loss else []
        scalings = [each for each in nodes if scales(each) and each.op.grad]
        # The last division by the number of backward passes averages over those, even if a batch has as many samples.
        # But a literal that is the only one may stand for either.
        by_backwards = [each for each in scalings if divisor_of(each.op) == traced.ours[0].backwards]
        either = by_backwards if len(by_backwards) == 1 and traced.has_literal_divisor(by_backwards[0].op) else []
        averaging = [] if either else by_backwards[-1:]
        for node in scalings:
            if not node.reference or node in averaging or not is_multiple(divisor_of(node.op), sizes.rank):
                continue
            is_first = not any(each.op.site in found for each in graph.ancestors(node))
            ours, theirs = divisor_of(node.op), divisor_of(node.reference)
            is_constant = is_multiple(theirs, sizes.own) and not math.isclose(theirs / ours, sizes.joined / sizes.rank)
            if (
                is_first
                and is_constant
                and _divides_a_sum(graph, node, nodes)
                and not _is_weight(graph, node, scalings)
            ):
                doubt = _doubt(graph, node, traced, sizes, node in either)
                found[node.op.site] = ConstantDivisor(node.op.site, sizes.own / sizes.joined, doubt)
    return list(found.values())


def _divides_a_sum(graph: MatchedGraph, node: MatchedOp, nodes: list[MatchedOp]) -> bool:
    """It is given a sum over the batch, or the terms that are summed next."""
    inputs = graph.inputs(node)
    if any((each.fit.factor or 1) < 1 for each in inputs):
        return True
    is_summed = any(each.op.name == "sum" and not each.op.shape and node.number in each.op.inputs for each in nodes)
    return any(each.fit.joined for each in inputs) and (is_summed or not node.op.shape)


def _is_weight(graph: MatchedGraph, node: MatchedOp, scalings: list[MatchedOp]) -> bool:
    """Its result is divided later, by a count that grows with the batch."""
    return any(_divides_by_a_count(graph, each) and node in graph.ancestors(each) for each in scalings)


def _divides_by_a_count(graph: MatchedGraph, node: MatchedOp) -> bool:
    if node.op.shape or "div" not in node.op.name or not node.reference:
        return False
    given = [each for each in map(graph.node, node.op.inputs) if not each.op.grad]
    names = {source.op.name for each in given for source in (each, *graph.ancestors(each))}
    is_counted = any(name in ("sum", "count_nonzero") or name.startswith("dist.") for name in names)
    return is_counted or divisor_of(node.reference) > divisor_of(node.op)


def _doubt(graph: MatchedGraph, node: MatchedOp, traced: TracedStep, sizes: events.BatchSizes, is_either: bool) -> str:
    """A divisor that counts the batch's samples, or their tokens or pixels, is a product of some tensor's sizes."""
    divisor, backwards = divisor_of(node.op), traced.ours[0].backwards
    counts = {sizes.rank, *(count for each in graph.ancestors(node) for count in _counts(each.op))}
    if is_either:
        meaning = "is both the batch size and the number of accumulated micro-batches"
    elif any(math.isclose(divisor, count * each) for count in counts for each in (1, backwards)):
        return ""
    else:
        meaning = "may be a weight, or may count the batch's samples"
    return (
        f"{line(place_of(node.op))} divides a sum over the batch by the constant {divisor:g}, which {meaning}; "
        "take the batch size from the batch, as with len(x)"
    )


def _counts(op: events.TracedOp) -> list[int]:
    """Of the elements along its first axes, and of the positions in a batch that has its channels first."""
    return [*op.lengths, *accumulate(op.shape, mul), math.prod(op.shape[:1] + op.shape[2:])]
