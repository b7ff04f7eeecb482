"""Adds up the memory that a rank's models need as they are made, and ends the rank before it takes too much.

The sums leave out activations and buffers, so they err towards running the job. A new
tensor takes no memory until it is written.
"""

import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from instep.check import events
from instep.check.memory import available
from instep.check.probes import journal, position
from instep.instrument import fake_device, hooks
from instep.instrument.probe import Probe
from instep.instrument.tensors import dense_parts
from instep.torch_compat import modes, modules, sharding

_SMALL = 1 << 16  # elements; such parameters add up to little, and are left out
_FEWEST_BYTES = 2  # of a pretrained weight
_ADAM = (torch.optim.Adam, torch.optim.AdamW, torch.optim.Adamax, torch.optim.NAdam, torch.optim.RAdam)
_USES_OF_A_MODEL = ("to", "cuda", "named_parameters", "state_dict", "load_state_dict", "__call__")


class MemoryProbe(Probe):
    def __init__(self, room: int, keeps_state: bool, end: Callable[[events.Event], NoReturn]) -> None:
        """`room` is for all ranks, in bytes. Without `keeps_state`, optimizers may never be given a gradient."""
        super().__init__(journal.fail)
        self._room, self._keeps_state, self._end = room, keeps_state, end
        self._own_room = available.within_ulimit()
        self._owners: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_new_optimizer = False
        self._parameters = self._bytes = 0  # of all that were made, though some may be gone
        self._is_over = False

    def install(self) -> None:
        self.keep(
            register_module_parameter_registration_hook(self._registered),  # type: ignore[arg-type]
            hooks.on_call(nn.Module, "to_empty", self._materializing),
            hooks.on_optimizer_made(self._optimizer_made),
            position.listen(forward=self._forward),
        )

    def expect(self, parameters: int) -> None:
        """For a model that is about to be read from a checkpoint, or downloaded. Its ranks may share it out."""
        if fake_device.installed:  # on real GPUs it may never lie in main memory
            self._require(parameters, parameters * _FEWEST_BYTES // _ranks(), "weights")

    @journal.shielded
    def _registered(self, module: nn.Module, name: str, parameter: Any) -> nn.Parameter | None:
        with modes.without_overrides():
            if type(parameter) is not nn.Parameter or parameter.numel() < _SMALL or not parameter.is_cpu:
                return None
            self._owners[id(module)] = module
            if not self._is_over and not self._fits(self._bytes + parameter.nbytes):
                self._parameters, self._bytes = _size_of(each for each in self._alive() if each is not parameter)
            self._parameters += parameter.numel()
            self._bytes += parameter.nbytes
            if not self._is_over and self._fits(self._bytes):
                return None
            self._count_on()
            return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)

    def _count_on(self) -> None:
        """The rest of the model is made on the meta device, to learn its size. The rank ends when it is used."""
        self._write(self._parameters, self._bytes, "weights")
        if not self._is_over:
            self._is_over = True
            for name in _USES_OF_A_MODEL:
                self.keep(hooks.on_call(nn.Module, name, lambda *_, **__: self._end(events.Stopped("size"))))

    @journal.shielded
    def _materializing(self, model: nn.Module, /, *, device: Any = None, **kwargs: Any) -> None:
        with modes.without_overrides():
            if _is_in_main_memory(device):
                self._owners.update({id(each): each for each in model.modules()})
                new = [sharding.local_part(each) for each in model.parameters() if each.is_meta]
                new = new if kwargs.get("recurse", True) else []
                needed = sum(each.numel() * each.element_size() for each in new)
                self._require(sum(each.numel() for each in model.parameters()), needed, "weights")

    def _optimizer_made(self, optimizer: Any) -> None:
        self._optimizers.add(optimizer)
        self._has_new_optimizer = True

    @journal.shielded
    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """By the first forward pass a model has been sharded, cast and frozen."""
        if not (self._has_new_optimizer and torch.is_grad_enabled()):
            return
        if _ranks() > 1 and not dist.is_initialized():
            return  # the script may be for one process, and is then started again
        self._has_new_optimizer = False
        with modes.without_overrides():
            trained: dict[int, tuple[torch.Tensor, int]] = {}
            for optimizer in self._optimizers:
                for group in optimizer.param_groups:
                    copies = 1 + _has_buckets(module) + self._keeps_state * _state_tensors(optimizer, group)
                    trained |= {id(each): (each, copies) for each in group["params"] if each.requires_grad}
            parameters, needed = _size_of([*self._alive(), *module.parameters()])
            needed += sum(_size_of([each])[1] * copies for each, copies in trained.values())
        what = "weights, gradients and optimizer state" if self._keeps_state else "weights and gradients"
        self._require(parameters, needed, what)

    def _alive(self) -> list[torch.Tensor]:
        owners = list(self._owners.values())
        return [each for owner in owners for each in modules.own_parameters(owner).values() if each is not None]

    def _require(self, parameters: int, needed: int, what: str) -> None:
        if not self._fits(needed):
            self._write(parameters, needed, what)
            self._end(events.Stopped("size"))

    def _fits(self, needed: int) -> bool:
        return needed * _ranks() <= self._available()

    def _available(self) -> int:
        return self._room if self._own_room is None else min(self._room, self._own_room * _ranks())

    def _write(self, parameters: int, needed: int, what: str) -> None:
        journal.write(events.MemoryNeeded(parameters, needed, _ranks(), self._available(), what))


def _ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def _size_of(parameters: Iterable[torch.Tensor]) -> tuple[int, int]:
    """Their elements on all ranks, and their bytes in this rank's main memory."""
    distinct = [each for each in {id(each): each for each in parameters}.values() if not nn.parameter.is_lazy(each)]
    parts = (part for each in distinct for part in dense_parts(each) if part.is_cpu)
    return sum(each.numel() for each in distinct), sum(part.numel() * part.element_size() for part in parts)


def _has_buckets(model: nn.Module) -> bool:
    """Whether DDP holds a second copy of the gradients."""
    return isinstance(model, nn.parallel.DistributedDataParallel) and not model.gradient_as_bucket_view


def _state_tensors(optimizer: Any, group: dict[str, Any]) -> int:
    """For each parameter, of its size."""
    return 2 if type(optimizer) in _ADAM else int(type(optimizer) is torch.optim.SGD and bool(group["momentum"]))


def _is_in_main_memory(device: Any) -> bool:
    return device is not None and str(device) != "meta" and (bool(fake_device.installed) or str(device) == "cpu")
