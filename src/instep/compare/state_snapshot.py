"""Learns what a call reads and changes, and puts back what it changed."""

import copy
import weakref
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from instep.instrument import fake_device
from instep.torch_compat import kernels, modes


class StateSnapshot(modes.DispatchMode):
    """While it is active it saves each older tensor, generator and module before the call changes it."""

    def __init__(self) -> None:
        super().__init__()
        self.read: dict[int, torch.Tensor] = {}  # older tensors, by id, in the order of their first use
        self.modules: dict[int, nn.Module] = {}
        self.draws: set[str] = set()
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._views = WeakIdKeyDictionary()
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._generators: dict[int, tuple[torch.Generator, torch.Tensor]] = {}
        self._containers: dict[int, tuple[Any, Any]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        effects = modes.effects(op)
        if op is torch.ops.aten.lift_fresh.default:
            self.mark_as_made(args)
        if effects.random and ("attention" not in op.__name__ or kernels.drops_out(args, kwargs)):
            self.draws.add(op.__name__.partition(".")[0])
        for key, value in (*enumerate(args), *kwargs.items()):
            if isinstance(value, torch.Generator):
                self._generators.setdefault(kernels.identity(value), (value, value.get_state()))
            for tensor in fake_device.tensors_in([value], {}):
                # BatchNorm's kernels update its statistics without saying so.
                self._see(tensor, key in effects.written or ("batch_norm" in op.__name__ and not tensor.requires_grad))
        result = op(*args, **kwargs)
        if effects.is_view:
            for each in fake_device.tensors_in([result], {}):
                self._views[each] = None
        elif not effects.written:
            self.mark_as_made(fake_device.tensors_in([result], {}))
        return result

    def mark_as_made(self, tensors: list[torch.Tensor]) -> None:
        """These belong to the call."""
        self._made.update(storage for storage in map(fake_device.storage_of, tensors) if storage is not None)

    def save_attributes(self, owner: Any) -> None:
        """Save an object's attributes, and what its lists and dictionaries hold."""
        for each in owner.modules() if isinstance(owner, nn.Module) else [owner]:
            if isinstance(each, nn.Module):
                self.modules.setdefault(id(each), each)
            attributes = getattr(each, "__dict__", None)
            if isinstance(attributes, dict) and id(attributes) not in self._containers:
                for container in (attributes, *attributes.values()):
                    if isinstance(container, dict | list | set):
                        self._containers.setdefault(id(container), (container, copy.copy(container)))

    def restore(self) -> None:
        with modes.without_modes():
            for tensor, saved in reversed(self._tensors.values()):
                (tensor.data if tensor.shape == saved.shape else tensor.resize_(saved.shape)).copy_(saved)
        for generator, state in self._generators.values():
            generator.set_state(state)
        for container, saved in self._containers.values():
            container.clear()
            container.extend(saved) if isinstance(container, list) else container.update(saved)

    def _see(self, tensor: torch.Tensor, is_written: bool) -> None:
        if (storage := fake_device.storage_of(tensor)) is not None and storage in self._made:
            return
        if tensor not in self._views:
            self.read.setdefault(id(tensor), tensor)
        if is_written and id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = tensor, tensor.detach().clone()
