"""Causes in the backward pass, where the losses agree and a collective gives them the wrong gradient."""

from collections.abc import Iterator
from itertools import pairwise

from instep.check.scaling import events
from instep.check.scaling.analysis.traced_step import ScalingCause, TracedStep, place_of
from instep.check.scaling.layouts.events import BackwardCollective
from instep.report.places import Place

_FIX = (
    "in `backward`, sum the incoming gradients over the ranks, and only then take this rank's part; "
    "or use the collective of the same name in torch.distributed.nn.functional"
)


def through_collective(traced: TracedStep) -> ScalingCause | None:
    """A collective of the forward pass has no backward, or else one that the user wrote."""
    functions = traced.ranks.of(events.CustomFunction, 0)
    written: dict[events.CustomFunction, events.TracedOp] = {}
    for op, carries in _collectives_of_the_loss(traced):
        if function := next((each for each in functions if _inside(each.forward, op.stack)), None):
            written.setdefault(function, op)
        elif carries and op.name != "dist.broadcast" and "differentiable" not in op.facts:
            message = f"`{op.name}` passes no gradient back, so a rank's samples get none from the other ranks' losses"
            callers = [(place, "called from here") for place in op.stack[1:2]]
            return ScalingCause(
                "gather-drops-gradient", message, [(place_of(op), "the losses still agree"), *callers], op=op
            )
    causes = [_of_function(function, op, traced) for function, op in written.items()]
    if not causes:
        return None
    causes[0].places += [(each.places[0][0], "this may be the cause instead") for each in causes[1:]]
    return causes[0]


def own_collective(traced: TracedStep) -> ScalingCause | None:
    """One that the user's code issues only while the backward pass runs, as from a tensor's hook."""
    # Checkpointing runs the forward pass's lines again, and DDP's buckets are issued under the line of `backward`.
    known = {op.stack[0].site for op in traced.ranks.of(events.TracedOp, 0) if op.stack}
    stacks = (each.stack for each in traced.ranks.of(BackwardCollective, 0))
    if not (place := next((each[0] for each in stacks if each and each[0].site not in known), None)):
        return None
    factor = traced.difference.factor
    message = "the gradients diverge from the single-process run in the backward pass"
    fix = "DDP averages the gradients by itself; without it, sum them and divide once by the world size"
    places = [(place, "a guess: this collective runs during it"), (traced.ours[0].backward_at, "")]
    return ScalingCause("gradient-scale" if factor else "gradient-differs", message, places, fix=fix if factor else "")


def _collectives_of_the_loss(traced: TracedStep) -> Iterator[tuple[events.TracedOp, bool]]:
    """Each with whether it is given a tensor that requires a gradient."""
    for graph in traced.graphs:
        for node in graph.ancestors(graph.loss) if graph.loss and graph.loss.reference else ():
            if node.op.name.startswith("dist."):
                yield node.op, "carried" in node.op.facts or any(each.op.grad for each in graph.inputs(node))


def _of_function(function: events.CustomFunction, op: events.TracedOp, traced: TracedStep) -> ScalingCause:
    name = function.backward.function
    stacks = (each.stack for each in traced.ranks.of(BackwardCollective, 0))
    issued = next((place for stack in stacks if (place := _inside(function.backward, stack))), None)
    forward = _inside(function.forward, op.stack)
    callers = [(outer, "called from here") for inner, outer in pairwise(op.stack) if inner is forward]
    places = [(issued or function.backward, ""), (forward, "the losses still agree"), *callers]
    if not issued:
        message = f"`{name}` issues no collective, so a rank's samples get no gradient from the other ranks' losses"
        return ScalingCause("gather-drops-gradient", message, places, fix=_FIX)
    slug = "gradient-scale" if traced.difference.factor else "gradient-differs"
    return ScalingCause(slug, f"`{name}` does not give the gradient of `{op.name}`", places, fix=_FIX)


def _inside(function: Place, stack: tuple[Place, ...]) -> Place | None:
    """The line of that function in a stack."""
    return next((each for each in stack if (each.file, each.function) == (function.file, function.function)), None)
