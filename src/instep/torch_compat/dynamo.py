"""Keeping instep's code out of torch.compile's way, without importing torch._dynamo."""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

from instep.torch_compat.patch import skipped_by_warnings

F = TypeVar("F", bound=Callable[..., Any])

GRAPH_POOL_SEAM = "torch._inductor.cudagraph_trees", "_use_cuda_memory_pool_manager"

is_tracing = torch.compiler.is_dynamo_compiling


def is_imported() -> bool:
    """If not, nothing has been compiled."""
    return "torch._dynamo" in sys.modules


def never_compile(function: F) -> F:
    """Dynamo leaves this function's frames, and all below them, alone.

    It still inlines the function where compiled code calls it, so that must begin by asking `is_tracing()`.
    """
    return _skipped(function, below=eval_frame._FrameAction.SKIP)


def runs_while_tracing(function: F) -> F:
    """Dynamo calls this function for real as it traces, and takes its result as a constant."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def pass_through(function: F) -> F:
    """Dynamo leaves this function's frames alone, but still compiles what they call."""
    return _skipped(function, below=eval_frame._FrameAction.DEFAULT)


def _skipped(function: F, below: Any) -> F:
    code = skipped_by_warnings(function).__code__  # first, since that replaces the code
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, below))
    return function


def is_compiled(code: CodeType) -> bool:
    """Whether dynamo wrote this code in place of the user's."""
    return any(name.startswith(("__compiled_fn", "__resume_at")) for name in code.co_names)
