"""Learns, from the collectives of a rank's first optimizer step, with which ranks it splits a model."""

from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal

import torch

from instep.instrument import hooks, user_code
from instep.instrument.journal import OnFailure, shielded
from instep.instrument.probe import Probe
from instep.instrument.topology import Exchange, Ranks
from instep.library import nested
from instep.torch_compat import autograd, modes, modules, parallelism

if TYPE_CHECKING:
    from instep.torch_compat import c10d

_MOST_CALLS = 20_000  # that are looked at; a job that has no optimizer would otherwise pay for ever
_MOST_BACKWARD_PASSES = 64  # by then every stage has passed gradients back, however long the accumulation
_MOST_SHAPES = 4  # for one kind of call; those of experts change with every batch


class ExchangeProbe(Probe):
    """Writes each kind of `Exchange` once. Remove it after the first optimizer step."""

    def __init__(self, write: Callable[[Exchange], object], on_failure: OnFailure | None = None) -> None:
        super().__init__(on_failure)
        self.nodes: set[int] = set()  # the sequence numbers of autograd functions that may have communicated
        self._write = write
        self._shapes: dict[tuple[object, ...], set[tuple[int, ...]]] = {}
        self._calls = self._backward_passes = 0

    def install(self) -> None:
        self.keep(hooks.on_backward(self._on_backward))
        if torch.distributed.is_available():
            self.keep(hooks.on_collective(self._on_collective))

    def _on_backward(self, call: hooks.BackwardCall) -> None:
        self._backward_passes += call.accumulates and not autograd.in_backward()
        if self._backward_passes > _MOST_BACKWARD_PASSES or self._calls > _MOST_CALLS:
            self.remove()

    @shielded
    def _on_collective(self, operator: "c10d.Operator", args: tuple[Any, ...], caller: FrameType | None) -> None:
        self._calls += 1
        if not caller or self._calls > _MOST_CALLS or "barrier" in operator.name:
            return
        library = parallelism.library_of(user_code.library_frames(caller))
        if library == "wrapper" or not (ranks := _peers(operator, args)):
            return
        with modes.without_overrides():
            exchange = self._describe(operator.name, ranks, nested.tensors(args), caller, library)
        kind = exchange.carries, exchange.op, exchange.ranks, exchange.during, exchange.library
        shapes = self._shapes.setdefault(kind, set())
        if exchange.shape not in shapes and len(shapes) < _MOST_SHAPES:
            shapes.add(exchange.shape)
            self._write(exchange)

    def _describe(
        self, op: str, ranks: Ranks, tensors: list[torch.Tensor], caller: FrameType, library: parallelism.Library
    ) -> Exchange:
        codes = {frame.f_code for frame in user_code.frames(caller)}
        node, in_function = autograd.running_node(), autograd.in_function()
        during: Literal["forward", "backward", "other"]
        during = "backward" if autograd.in_backward() else "forward" if modules.MODULE_CALL in codes else "other"
        if in_function != autograd.in_backward() and (in_function or node):  # both: a forward pass that is recomputed
            self.nodes.add(autograd.sequence_number() - 1 if in_function else autograd.running_node_number())
        shape = max((tuple(each.shape) for each in tensors), key=len, default=())
        is_real = any(each.is_floating_point() or each.is_complex() for each in tensors)
        carries: Literal["activations", "stage", "other"] = "other"
        is_known = any(kind[0] == "stage" and kind[2] == ranks for kind in self._shapes)
        if op in ("send", "recv") and (during == "other" or is_known):
            # Weights and gradients that are averaged through sends travel only after a backward pass.
            is_stage = is_real and len(shape) > 1 and (is_known or not self._backward_passes)
            carries = "stage" if is_stage or library == "pipelining" else "other"
        elif is_real and op not in ("broadcast", "scatter") and (during != "other" or not self._backward_passes):
            is_differentiated = in_function or (bool(node) and not autograd.accumulates_gradient(node))
            is_differentiated |= any(each.grad_fn is not None for each in tensors)
            # Statistics, such as SyncBatchNorm's, are one row of numbers.
            is_matrix = len(shape) > 1 and not (op == "all_gather" and shape[:-1] == (1,))
            if (is_differentiated and is_matrix) or (library and during != "other"):
                carries = "activations"
        return Exchange(carries, op, ranks, shape, during, library)


def _peers(operator: "c10d.Operator", args: tuple[Any, ...]) -> Ranks:
    from instep.torch_compat import c10d  # torch may be built without it

    members = c10d.members(c10d.unbox_group(args[operator.group])) or ()
    if len(members) < 2:
        return ()
    return (members[args[operator.root]],) if operator.tag is not None and operator.root is not None else members
