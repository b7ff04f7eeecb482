"""Gives a call float64 copies of the older tensors that it reads.

The tensors themselves cannot be converted and converted back: that would cut the hooks by which DDP reduces them.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from instep.instrument.float64 import WIDER
from instep.torch_compat import patch


class Float64Copies(TorchFunctionMode):
    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        super().__init__()
        narrow = (each for each in tensors if each.dtype in WIDER)
        self._copies = {id(each): _widened(each) for each in narrow}
        self.all = list(self._copies.values())

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*map(self.of, args), **{name: self.of(each) for name, each in (kwargs or {}).items()})

    def of(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.of, value))
        return self._copies.get(id(value), value)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """No mode sees the arguments of a custom autograd function, such as DataParallel's broadcast."""
        stock = vars(torch.autograd.Function)["apply"]

        def apply(kind: type, /, *args: Any, **kwargs: Any) -> Any:
            return stock.__get__(None, kind)(*map(self.of, args), **kwargs)

        undo = patch.replace(torch.autograd.Function, "apply", classmethod(apply))
        try:
            with self:
                yield
        finally:
            undo()


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(WIDER[tensor.dtype]).requires_grad_(tensor.requires_grad)
