"""Dispatch modes, what an operator's schema says, and ways to keep an operation from the modes that are active."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

PYTHON_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.Python).add(torch._C.DispatchKey.PythonTLSSnapshot)

without_overrides = torch._C.DisableTorchFunction  # no `__torch_function__` is called within


@contextmanager
def without_modes() -> Iterator[None]:
    """No function mode, dispatch mode or autograd sees the operations within."""
    with without_overrides(), torch._C._ExcludeDispatchKeyGuard(PYTHON_KEYS), torch.no_grad():
        yield


@contextmanager
def with_modes_removed() -> Iterator[None]:
    """The modes that are active see nothing within, but one that is entered there does, such as `torch.device`."""
    removed = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with torch._C._ExcludeDispatchKeyGuard(PYTHON_KEYS):
            yield
    finally:
        for mode in reversed(removed):
            torch._C._push_on_torch_function_stack(mode)


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under these modes, and the wrapper would import dynamo


class Effects(NamedTuple):
    is_view: bool
    written: frozenset[int | str]  # positions and names of arguments
    random: bool


@cache
def effects(op: Any) -> Effects:
    schema = op._schema
    written = [(index, each.name) for index, each in enumerate(schema.arguments) if _is_written(each)]
    is_view = any(each.alias_info and not each.alias_info.is_write for each in schema.returns)
    random = torch.Tag.nondeterministic_seeded in op.tags
    return Effects(is_view, frozenset(key for pair in written for key in pair), random)


def _is_written(argument: Any) -> bool:
    return bool(argument.alias_info and argument.alias_info.is_write)
