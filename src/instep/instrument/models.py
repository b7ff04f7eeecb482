"""The job's models, wrappers and optimizers, with names that are the same with and without the wrappers."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from instep.instrument import hooks, user_code
from instep.instrument.journal import OnFailure, shielded
from instep.instrument.probe import Probe
from instep.report.places import Place
from instep.torch_compat import ddp, modules


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's module inside any DDP, DataParallel, FSDP and torch.compile."""
    while (inner := modules.inner_module(module)) is not None:
        module = inner
    return module


def modules_of(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module below this one, without wrappers. A path is empty or ends in a dot."""
    module = unwrapped(module)
    yield path, module
    for name, child in module.named_children():
        yield from modules_of(child, f"{path}{name}.")


def tensors_of(model: nn.Module) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Each parameter and buffer once: its name, itself, and whether it is a parameter. Lazy ones are left out."""
    seen: set[int] = set()
    for path, module in modules_of(model):
        for is_parameter, members in ((True, modules.own_parameters(module)), (False, modules.own_buffers(module))):
            for name, tensor in members.items():
                if tensor is not None and id(tensor) not in seen and not nn.parameter.is_lazy(tensor):
                    seen.add(id(tensor))
                    yield path + name, tensor, is_parameter


@dataclass(eq=False)
class DdpInfo:
    """One DDP, as it was when it was made. Parameters are kept by id."""

    model: "weakref.ref[DistributedDataParallel]"
    place: Place | None
    group_name: str
    ranks: tuple[int, ...]  # global, in the group's order; none for a group that torch.distributed did not make
    names: dict[int, str]  # within the wrapped module
    frozen: set[int]  # made equal at the start, but never reduced
    ignored: set[int]


class OptimizerInfo(NamedTuple):
    number: int  # from 0, in the order in which they were made
    place: Place | None


class ModelRegistry(Probe):
    """Once installed it hears of each DDP and optimizer. Models are named by `add_model`. It keeps nothing alive.

    Tensors are kept by id, since a weak reference to one breaks `swap_tensors`. Their names outlive their model, as an
    optimizer's parameters do, until another tensor with the same id is named.
    """

    def __init__(self, on_failure: OnFailure | None = None) -> None:
        super().__init__(on_failure)
        self.tensor_names: dict[int, str] = {}
        self.wrappers: dict[int, DdpInfo] = {}  # by the id of each DDP that is alive
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, OptimizerInfo] = weakref.WeakKeyDictionary()
        self._modules: dict[int, tuple[str, weakref.ref[nn.Module]]] = {}  # a module may be unhashable
        self._optimizers_made = 0

    def install(self) -> None:
        """A listener that subscribes to these hooks later finds the new object registered."""
        self.keep(hooks.on_ddp_made(self._add_ddp), hooks.on_optimizer_made(self._add_optimizer))

    def add_model(self, model: nn.Module, prefix: str = "") -> None:
        """Name a model's modules and tensors by their paths, after `prefix`."""
        prefix += "." * bool(prefix)
        for path, module in reversed(list(modules_of(model, prefix))):  # one that is shared gets its first path
            self.name_module(module, path.removesuffix("."))
            members = [*modules.own_parameters(module).items(), *modules.own_buffers(module).items()]
            self.tensor_names |= {id(each): path + name for name, each in reversed(members) if each is not None}

    def name_module(self, module: nn.Module, name: str) -> None:
        key, known = id(module), self._modules
        known[key] = name, weakref.ref(module, lambda _: known.pop(key, None))

    def name_of(self, held: nn.Module | torch.Tensor) -> str | None:
        if isinstance(held, nn.Module):
            return found[0] if (found := self._modules.get(id(held))) else None
        return self.tensor_names.get(id(held))

    def parameters_of(self, optimizer_groups: list[dict]) -> list[tuple[str, torch.Tensor]]:
        """Of an optimizer's `param_groups`. One that no known model holds is named by its place in them."""
        names = self.tensor_names
        return [
            (names.get(id(parameter)) or f"param_groups[{number}][{index}]", parameter)
            for number, group in enumerate(optimizer_groups)
            for index, parameter in enumerate(group["params"])
        ]

    def wrapper_of(self, parameter: torch.Tensor) -> DdpInfo | None:
        """The latest DDP that was made around it."""
        return next((each for each in reversed(self.wrappers.values()) if id(parameter) in each.names), None)

    @shielded
    def _add_ddp(self, model: DistributedDataParallel) -> None:
        from instep.torch_compat import c10d  # torch may be built without it

        key, wrappers, managed = id(model), self.wrappers, ddp.managed(model)
        names = {id(parameter): name for name, parameter in model.module.named_parameters()}
        wrappers[key] = DdpInfo(
            model=weakref.ref(model, lambda _: wrappers.pop(key, None)),
            place=user_code.user_place(),
            group_name=model.process_group.group_name,
            ranks=c10d.members(model.process_group) or (),
            names=names,
            frozen={id(each) for each in managed if not each.requires_grad},
            ignored=names.keys() - map(id, managed),
        )

    @shielded
    def _add_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizers[optimizer] = OptimizerInfo(self._optimizers_made, user_code.user_place())
        self._optimizers_made += 1
