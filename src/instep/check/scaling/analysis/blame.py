"""Finds the cause of a difference: in the loss, then in the backward pass, then in what is done to the gradients."""

import math

from instep.check.scaling import events
from instep.check.scaling.analysis import NoVerdict, backward, differences, forward
from instep.check.scaling.analysis.differences import RankSteps
from instep.check.scaling.analysis.graphs import MatchedGraph, MatchedOp
from instep.check.scaling.analysis.traced_step import ScalingCause, TracedStep, place_of
from instep.check.scaling.launch_events import ScalingRecords
from instep.instrument import precision
from instep.report.places import line

_EXACT = 1e-6  # a factor that is measured in float64
_NEVER_BINDS = 1e6  # scripts clip to such a norm only to measure it
_ACCUMULATED_NOISE = 100 * precision.FLOAT64_NOISE  # a part of a gradient has more rounding than the whole


def cause_of(traced: TracedStep) -> ScalingCause:
    if cause := local_clip(traced.ours):
        return cause
    if differences.between(traced.ours, traced.theirs, "backward").size <= _ACCUMULATED_NOISE:
        return _after_backward(traced) or _unexplained(traced, "after the backward pass")
    losses = [(graph, graph.loss) for graph in traced.graphs if graph.loss and graph.loss.reference]
    for graph, loss in losses:
        if not loss.fit.holds:
            return forward.mismatch(graph, loss, traced)
    scaled = [(graph, loss) for graph, loss in losses if loss.fit.factor not in (None, traced.micro_batches)]
    factor = traced.difference.factor
    if scaled and factor and math.isclose(factor * traced.micro_batches, scaled[0][1].fit.factor or 0):
        return forward.multiple(*scaled[0], traced)
    if cause := backward.through_collective(traced) or _hook(traced) or (_after_backward(traced) if factor else None):
        return cause
    if scaled:
        return forward.multiple(*scaled[0], traced)
    summed = (cause for graph, loss in losses if (cause := _summed_means(graph, loss, traced)))
    return backward.own_collective(traced) or next(summed, None) or _unexplained(traced, "in the backward pass")


def local_clip(ranks: RankSteps) -> ScalingCause | None:
    """This is a fault whether or not the limit is reached in the steps that were run."""
    step = ranks[0]
    if (step.clip_limit or 0) >= _NEVER_BINDS:
        return None
    if step.clip_sees == "shard":
        message = "each rank clips its shard of the gradient by that shard's own norm"
        return ScalingCause("clip-sharded-gradient", message, [(step.clipped_at, "sees only this rank's shards")])
    if step.clip_sees == "nothing":
        message = "this clips nothing, because ZeRO has taken the gradients off the parameters"
        return ScalingCause("clip-sharded-gradient", message, [(step.clipped_at, "every `.grad` is None here")])
    if "unclipped" not in step.gradients or differences.agree(ranks, "unclipped"):
        return None
    message = "each rank clips its own gradient, before the ranks have averaged theirs"
    return ScalingCause("clip-before-reduce", message, [(step.clipped_at, "the ranks' gradients still differ here")])


def single_class(ranks: ScalingRecords, reference: ScalingRecords, devices: int) -> ScalingCause | None:
    """Why gradients are zero whatever the data. Other zeros may pass, as when a margin is met or all rewards tie."""
    graph = MatchedGraph(ranks, reference, 0, 1, devices)
    for node in graph.ancestors(graph.loss) if graph.loss else ():
        if node.op.grad and "single-class" in node.op.facts:
            message = f"every gradient is zero, because `{node.op.name}` is taken over a single class"
            return ScalingCause("single-class-loss", message, [(place_of(node.op), "its probability is always 1")])
    return None


def _summed_means(graph: MatchedGraph, loss: MatchedOp, traced: TracedStep) -> ScalingCause | None:
    """The ranks' losses average to one process's, and every gradient is larger by the number of ranks."""
    if not loss.fit.is_pooled or not math.isclose(traced.difference.factor or 0, traced.devices, rel_tol=_EXACT):
        return None
    if not (op := next((each.op for each in graph.inputs(loss)), None)):
        return None
    message = "each rank's loss is a mean over its own samples, and their gradients are summed, not averaged"
    fix = "where gradients are summed, as under FSDP's set_gradient_divide_factor(1), divide by the count of all ranks"
    return ScalingCause("gradient-scale", message, [(place_of(op), "normalized for this rank alone")], fix=fix)


def _hook(traced: TracedStep) -> ScalingCause | None:
    if (hook := traced.ranks.feature("comm-hook")) is None:
        return None
    message = "the communication hook does not give the mean of the ranks' gradients"
    fix = "have the hook divide the ranks' sum by the world size; if it compresses on purpose, accept this finding"
    return ScalingCause("gradient-differs", message, [(hook.place, "registered here")], fix=fix)


def _after_backward(traced: TracedStep) -> ScalingCause | None:
    ops, touched, changes = traced.ranks.of(events.TracedOp, 0), set[int](), []
    for number, op in enumerate(ops):
        if op.name == "gradients" or not touched.isdisjoint(op.inputs):
            touched.add(number)
            changes.append(op)
    changes = [op for op in changes if op.stack and "clipping" not in op.facts]
    reductions = [index for index, op in enumerate(changes) if op.name.startswith("dist.")]
    edits = [index for index, op in enumerate(changes) if op.name.endswith("_") and "zero" not in op.name]
    scalings = [index for index, op in enumerate(changes) if "div" in op.name or "mul" in op.name]
    if factor := traced.difference.factor:
        theirs = {op.site: op.numbers for op in traced.reference.of(events.TracedOp)}
        by_world = [index for index in scalings if changes[index].numbers != theirs.get(changes[index].site)]
        if factor > 1 and reductions and not any("mul" in changes[index].name for index in by_world):
            op, message = changes[reductions[0]], "the ranks' gradients are summed, and not averaged"
            return ScalingCause(
                "gradient-scale", message, [(place_of(op), "a sum")], fix="divide the sum by the world size"
            )
        if by_world:
            message = "the gradients are scaled by the world size once too often"
            fix = "DDP averages the gradients by itself; without it, sum them and divide once"
            return ScalingCause("gradient-scale", message, [(place_of(changes[by_world[-1]]), "")], fix=fix)
    if edits and reductions and edits[0] < reductions[0] and not differences.agree(traced.ours, "backward"):
        message = "each rank changes its own gradient, before the ranks have averaged theirs"
        places = [(place_of(changes[edits[0]]), ""), (place_of(changes[reductions[0]]), "averaged here")]
        return ScalingCause("clip-before-reduce", message, places)
    step, limit = traced.ours[0], traced.theirs[0].clip_limit
    if step.clip_limit != limit:
        message = f"gradients are clipped to {step.clip_limit} on the ranks, and to {limit} on one process"
        return ScalingCause("setting-differs", message, [(step.clipped_at, "")])
    if edits or reductions:
        op = changes[(edits or reductions)[0]]
        message = "the backward pass is right, but its gradients are then changed differently than on one process"
        return ScalingCause("gradient-differs", message, [(place_of(op), "first changed here")], op=op)
    return None


def _unexplained(traced: TracedStep, when: str) -> ScalingCause:
    step = traced.ours[0]
    if assumed := traced.reference.of(events.AssumedJoin):
        raise NoVerdict(f"the gradients differ, but at {line(assumed[0].place)} {assumed[0].what}, which may be why")
    layers = [name for name, size in traced.difference.layers.items() if not size <= precision.FLOAT64_NOISE]
    details = [f"the last layer whose gradient differs is `{layers[-1]}`"] if layers else []
    message = (
        f"the gradients diverge from the single-process run {when}"
        if traced.graphs
        else "the gradients differ from the single-process run"
    )
    return ScalingCause("gradient-differs", message, [(step.backward_at or step.place, "")], details)
