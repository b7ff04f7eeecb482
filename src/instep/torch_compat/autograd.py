"""Autograd's counters, its engine and its graph."""

from collections.abc import Callable
from typing import Any

import torch

BACKWARD_SEAM = torch.autograd, "_engine_run_backward"  # called by `backward` and `grad`, with the roots first
# The modules whose autograd functions wrap collectives.
DIFFERENTIABLE_COLLECTIVES = "torch.distributed.nn", "torch.nn.modules._functions", "torch.distributed.fsdp"

sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr  # that of the next node made on this thread
backward_id: Callable[[], int] = torch._C._current_graph_task_id  # -1 outside backward


def backward_arguments(
    roots: Any,
    gradients: Any = None,
    keep_graph: bool = False,
    create_graph: bool = False,
    inputs: Any = (),
    *_: Any,
    accumulate_grad: bool = True,
    **__: Any,
) -> tuple[Any, Any, bool, bool]:
    """Of a call of `BACKWARD_SEAM`: its roots, its inputs, whether it accumulates and whether it keeps the graph."""
    return roots, inputs, accumulate_grad, bool(keep_graph or create_graph)


def in_backward() -> bool:
    return backward_id() != -1


def in_function() -> bool:
    """Whether a torch.autograd.Function's forward is running. Only that and inference mode turn forward-mode AD off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_plain_eager() -> bool:
    """Whether an operation issued now would simply run: not in backward, a transform or torch.compile's tracing."""
    traced = torch.compiler.is_compiling() or torch._C._is_tracing() or torch._guards.active_fake_mode() is not None
    return not (traced or in_backward() or torch._C._are_functorch_transforms_active())


def running_node() -> str:
    node = torch._C._current_autograd_node()
    return node.name() if node else ""


def running_node_number() -> int:
    return node_number(torch._C._current_autograd_node())


def accumulates_gradient(node_name: str) -> bool:
    """Such a node stands for a leaf, and runs its hooks."""
    return node_name.endswith("AccumulateGrad")


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Callbacks run in the order given, so one added as DDP issues a bucket runs before DDP waits for it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def node_number(node: Any) -> int:
    return node._sequence_nr()


def functions_behind(tensors: list[torch.Tensor]) -> list[Any]:
    """The subclasses of torch.autograd.Function whose backward would run, nearest first."""
    nodes = [each.grad_fn for each in tensors if each.grad_fn]
    seen = set(nodes)
    for node in nodes:
        following = dict.fromkeys(each for each, _ in node.next_functions if each and each not in seen)
        seen.update(following)
        nodes += following
    return list(dict.fromkeys(type(node)._forward_cls for node in nodes if is_custom(node)))  # type: ignore[attr-defined]


def is_custom(node: Any) -> bool:
    """Whether a node belongs to a torch.autograd.Function, whose backward may hold a collective."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)
