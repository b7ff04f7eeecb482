"""Names the line at which a gradient goes wrong, once the forward pass agrees."""

from collections.abc import Iterable
from functools import cache, cached_property

import numpy as np

from instep.check.scaling.analysis.traced_step import ScalingCause
from instep.check.scaling.layouts.analysis.forward_blame import noted
from instep.check.scaling.layouts.analysis.gradients import IterationGradients, PieceStep, factor_between, is_close
from instep.check.scaling.layouts.analysis.traces import MatchedTrace, Trace, Traces, gradient_pair
from instep.check.scaling.layouts.events import GradientState
from instep.instrument import precision
from instep.report import phrases
from instep.report.places import Place

Places = list[tuple[Place | None, str]]


def changed_afterwards(gradients: IterationGradients, clips: bool) -> ScalingCause | None:
    """Set if each wrong gradient was once what one process had. `clips` says that only large gradients go wrong."""
    # A gradient that is still a partial sum is read only at the step. Unclipped, it has been seen to be right.
    wrong = [each for each in gradients.wrong if not clips or all(state.sketches for state in each.ours.states)]
    changes = [_spoiling_change(each) for each in wrong]
    if not (changes and all(changes)):
        return None
    change, step = changes[-1], wrong[-1]
    assert change
    if clips and all(each.factor for each in wrong):
        factors = sorted(each.factor or 1 for each in wrong)
        if is_close(factors[0], factors[-1]):
            how = "counts some gradients twice" if factors[0] < 1 else "leaves some gradients out"
        else:
            how = "is not the same on all ranks, as each sees only its own gradients"
        details = [
            "the gradients are right until they are clipped; one step's loss is scaled up so that they reach the limit"
        ]
        return ScalingCause(
            "clip-norm-differs", f"the norm for gradient clipping {how}", noted(change.stack, "clipped here"), details
        )
    message = f"the gradient of `{step.part.name}` is right after the backward pass, and wrong at the step"
    fix = "reduce a gradient only over ranks that hold the same elements and computed different parts of it"
    slug = "gradient-scale" if step.factor else "gradient-differs"
    return ScalingCause(slug, message, noted(change.stack, "changed here"), fix=fix)


def _spoiling_change(step: PieceStep) -> GradientState | None:
    """The change after the last state that both sides had, or one process's if the rank makes none."""
    ours = [each for each in step.ours.states if each.sketches and each.backwards == step.ours.states[-1].backwards]
    theirs = [each for each in step.theirs.states if each.sketches]
    for own in ours[::-1]:
        for other in theirs[::-1]:
            expected = np.frombuffer(other.sketches[step.slot])
            size = step.distance(np.frombuffer(own.sketches[0]), expected)
            if expected.any() and precision.nature(size, size) != "fault":
                return own if own.call else other
    return None


class GradientBlame:
    def __init__(self, traces: Traces, gradients: IterationGradients, backward_at: Place | None) -> None:
        self._traces, self._gradients, self._backward_at = traces, gradients, backward_at
        self._factor_of = cache(self._find_factor)
        trace = traces.reference.trace
        read = {key: number for number in sorted(trace.live) for key in trace.reads(number)}
        # The wrong gradient nearest the loss, since a fault spoils all that are computed after it.
        self.step = max(gradients.wrong, key=lambda each: (read.get(each.part.piece.target, -1), each.gradient.any()))

    def cause(self) -> ScalingCause:
        return self._between_backwards() or self._in_backward() or self._unsummed() or self._scaled() or self._other()

    @property
    def _name(self) -> str:
        return f"`{self.step.part.name}`"

    def _between_backwards(self) -> ScalingCause | None:
        last = self.step.ours.states[-1].backwards
        early = [each for each in self.step.changes if each.backwards < last]
        theirs = {
            each.stack[:1] for each in self.step.theirs.states if each.backwards < self.step.theirs.states[-1].backwards
        }
        if self.step.factor or not (early := [each for each in early if each.stack[:1] not in theirs]):
            return None
        message = "gradients are changed while they are still accumulating, so earlier batches get the change again"
        fix = "scale or reduce once, after the last backward pass; for a pipeline schedule pass scale_grads=False"
        return ScalingCause("gradient-differs", message, noted(early[0].stack, f"`{early[0].call}`"), fix=fix)

    def _in_backward(self) -> ScalingCause | None:
        """Follows the wrong gradient towards the loss, as far as the last value whose own gradient is wrong."""
        rank = self._traces.ranks[self.step.part.piece.rank]
        trace = rank.trace
        # A partial sum is no value of one process's, but what it is computed from shows the same gradient.
        partial = (each for own in self._own for each in trace.consumers[own] if self._is_right(rank, each) is None)
        beside = [] if self._is_partial else [i for each in partial for i in trace.nodes[each].inputs]
        region = trace.descendants([*self._own, *beside], lambda each: self._is_right(rank, each) is not True)
        wrong = [each for each in region if self._is_right(rank, each) is False]
        if not wrong:
            return None
        later = trace.descendants(trace.consumers[wrong[-1]], lambda each: self._is_right(rank, each) is None)
        later = [each for each in later if each in trace.live or trace.nodes[each].name.startswith("dist.")]
        functions = [each for each in (*later, wrong[-1]) if trace.nodes[each].name.startswith(("apply", "dist."))]
        functions.sort(key=lambda each: trace.nodes[each].name != "apply")
        readers = [each for each in later if trace.reads(each) and each in trace.consumers[wrong[-1]]]
        near = [each for each in functions if each == wrong[-1] or wrong[-1] in trace.nodes[each].inputs]
        # A Function that hands on its input unchanged is there for its backward.
        idle = [each for each in wrong[::-1] if self._is_partial and _is_identity(trace, each)]
        near = idle or near
        node = trace.nodes[next(iter([*near, *(readers if self._is_partial else ()), *functions, *later]), wrong[-1])]
        places = noted(node.stack, "the gradient is right after this, and wrong before it")
        if at := node.backward_at:
            inside = (each for each in self._traces.backward_collectives if each.function == at.function)
            places.insert(0, (next(inside, at), "its backward"))
        if not self.step.gradient.any():
            message = f"no gradient passes back through this call, so {self._name} gets none"
            return ScalingCause("gather-drops-gradient", message, places)
        if self.step.factor:
            message = f"the backward pass multiplies the gradient by {self.step.factor:.4g} here"
            fix = (
                "where all ranks go on with the same sum or gathered tensor, its backward must not sum over them again"
            )
            return ScalingCause("gradient-scale", message, places, fix=fix)
        if self._is_partial:
            message = "each rank computes a part of this input's gradient, and the parts are never summed"
            fix = "all-reduce the gradient of a replicated input in backward, or reduce-scatter that of a gathered one"
            return ScalingCause("unsummed-gradient", message, places, fix=fix)
        fix = "make this call's backward the transpose of what its forward does across the ranks"
        return ScalingCause(
            "gradient-differs", "the backward pass diverges from the single-process run here", places, fix=fix
        )

    def _unsummed(self) -> ScalingCause | None:
        if not self._is_partial:
            return None
        ranks = phrases.ranks(each.part.piece.rank for each in self._gradients.copies_of(self.step))
        message = f"{ranks} each compute a part of the gradient of their copy of {self._name}, and never sum the parts"
        trace = self._traces.ranks[self.step.part.piece.rank].trace
        used = [trace.nodes[each].stack for own in self._own for each in trace.consumers[own] if each in trace.live]
        places = [*noted(used[0] if used else (), "used here"), (self.step.part.held.made_at, "made here")]
        if len(self.step.part.target.paths) > 1:  # each use of a tied weight is right as it stands
            places[:0] = noted(self.step.ours.states[-1].stack[:1], "the copies of this tied weight diverge here")
        summed = [each for each in self._others_only if _is_collective(each)]
        return ScalingCause(
            "unsummed-gradient", message, [*places, *_first_lines(summed[:1], "others are summed here")]
        )

    def _scaled(self) -> ScalingCause | None:
        if not (factor := self.step.factor):
            return None
        pieces = [each for each in self._gradients.pieces if not each.is_blank]
        is_general = all(is_close(each.factor, factor) for each in pieces)
        theirs = {each.stack[:1] for each in self.step.theirs.states if _is_clipping(each)}
        own = [each for each in self.step.changes if each.stack[:1] not in theirs]
        right = {each.stack[:1] for other in pieces if not other.is_wrong for each in other.changes}
        changes = (
            own if is_general else [each for each in own if each.stack[:1] not in right] or self._others_only or own
        )
        note = "changes it" if changes and changes[0] in own else "changes only the gradients that are right"
        places = _first_lines(sorted(changes, key=lambda each: not _is_collective(each))[::-1], note)
        places = [*places, *self._loss_places] if is_general else [*places, (self.step.part.held.made_at, "made here")]
        if is_general and is_close(self._loss_factor, factor) and not any("div" in each.call for each in own):
            places = (
                [*self._loss_places, *places] if len(self._gradients.copies_of(self.step)) == 1 or not own else places
            )
        subject = "every gradient" if is_general else f"the gradient of {self._name}"
        fix = (
            "average over data-parallel replicas, sum over ranks and micro-batches that split one batch's loss, "
            "and divide an expert's gradient as the others are divided"
        )
        return ScalingCause(
            "gradient-scale", f"{subject} is {factor:.4g} times the single-process one", places, fix=fix
        )

    def _other(self) -> ScalingCause:
        held = self.step.part.held
        reductions = [each for each in self.step.changes if _is_collective(each)]
        places = [*_first_lines(reductions or self._others_only, "gradients are changed here")]
        places += [(held.wrapped_at, "reduced by this wrapper"), (self._backward_at, ""), (held.made_at, "made here")]
        fix = "reduce each gradient over exactly the ranks that hold the same elements of its parameter"
        message = f"the forward pass is right, but the gradient of {self._name} differs from the single-process one"
        return ScalingCause("gradient-differs", message, places, fix=fix)

    @cached_property
    def _own(self) -> list[int]:
        """The parameter, in its rank's trace."""
        piece = self.step.part.piece
        return [at for at, node in enumerate(self._traces.ranks[piece.rank].trace.nodes) if node.key == piece.key]

    @cached_property
    def _is_partial(self) -> bool:
        """Whether the gradients of the copies differ, and add up to the right one."""
        copies = self._gradients.copies_of(self.step)
        return not self.step.factor and bool(
            factor_between(np.sum([each.gradient for each in copies], 0), self.step.expected)
        )

    @cached_property
    def _others_only(self) -> list[GradientState]:
        """The changes that right gradients get, and this one does not."""
        own = {each.stack[:1] for each in self.step.changes}
        right = (each for each in self._gradients.pieces if not (each.is_wrong or each.is_blank))
        return list(
            {each.stack[:1]: each for other in right for each in other.changes if each.stack[:1] not in own}.values()
        )

    @cached_property
    def _last_loss(self) -> tuple[MatchedTrace, int] | None:
        for rank in self._traces.ranks[::-1]:
            for root in rank.trace.roots[::-1]:
                inputs = rank.trace.nodes[root].inputs
                if len(inputs) == 1 and rank.trace.nodes[inputs[0]].shape in ((), (1,)):
                    return rank, inputs[0]
        return None

    @cached_property
    def _loss_factor(self) -> float | None:
        """By which the ranks' gradient differs where it begins. DDP and FSDP rightly divide that away later."""
        if not self._last_loss:
            return None
        rank, loss = self._last_loss
        found = (factor for each in rank.trace.ancestors([loss])[::-1] for factor in self._factor_of(rank, each) or ())
        return next(filter(None, found), None)

    @property
    def _loss_places(self) -> Places:
        lines: Places = []
        if self._last_loss:
            rank, loss = self._last_loss
            lines = [(rank.trace.place(loss), "the loss")]
        return [*lines, (self._backward_at, "")]

    def _find_factor(self, rank: MatchedTrace, number: int) -> list[float | None] | None:
        """Against each tensor of one process with the same values; None if no gradient is known."""
        pairs = [pair for each in rank.overlaps(number) if (pair := gradient_pair(rank.trace, number, each))]
        most = max((len(each[0]) for each in pairs), default=0)
        is_telling = most > 1 or len(rank.trace.values[number]) == 1
        return [factor_between(*each) for each in pairs[::-1] if len(each[0]) == most] if pairs and is_telling else None

    def _is_right(self, rank: MatchedTrace, number: int) -> bool | None:
        if (factors := self._factor_of(rank, number)) is None:
            is_cut_off = rank.trace.nodes[number].requires_grad and number not in rank.trace.gradients
            return False if is_cut_off and not self.step.gradient.any() and rank.overlaps(number) else None
        start = self._loss_factor or 1
        if any(is_close(each, start) for each in factors):
            return True
        # Another factor than the parameter's own is made up for elsewhere.
        return not any(is_close(each, start * self.step.factor) for each in factors) if self.step.factor else False


def _is_identity(trace: Trace, number: int) -> bool:
    node = trace.nodes[number]
    return node.backward_at is not None and node.values == trace.nodes[node.inputs[0]].values


def _is_collective(state: GradientState) -> bool:
    return state.call.startswith("dist.")


def _is_clipping(state: GradientState) -> bool:
    """This only keeps a line from being shown first."""
    return (
        "clamp" in state.call
        or state.call == "_foreach_mul_"
        or "clip" in "".join(each.running for each in state.stack)
    )


def _first_lines(changes: Iterable[GradientState], note: str) -> Places:
    return [(each.stack[0], note) for each in changes]
