"""Labels the script's models and optimizers so that another launch, with other wrappers, gives them the same labels."""

import weakref
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DataParallel
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary
from xxhash import xxh3_64_hexdigest

from instep.check.probes import position
from instep.check.scaling.probes.context import ProbeContext, ScalingProbe
from instep.check.scaling.probes.flat_parameters import FlatParameters, Parameter
from instep.instrument import hooks, models, user_code
from instep.instrument.journal import shielded
from instep.torch_compat import optimizers

UNOWNED = "optimizer#"  # how the name of a parameter begins if no module holds it


class ModelLabels(ScalingProbe):
    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, models.OptimizerInfo] = weakref.WeakKeyDictionary()
        self.flat = FlatParameters(context.journal.fail)
        self._registry = models.ModelRegistry()
        self._roots: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._names = WeakIdKeyDictionary()  # a parameter keeps its first, whichever model a rank runs later
        self._kinds: Counter[str] = Counter()
        self._optimizers_made = 0
        self._is_replicating = False

    def install(self) -> None:
        self.include(self.flat)
        self.keep(hooks.on_optimizer_made(self._add_optimizer))
        if self.config.reference:
            self.replace(DataParallel, "forward", _without_replicas)
        else:
            self.keep(hooks.on_call(DataParallel, "parallel_apply", self._replicating))

    @property
    def has_optimizer(self) -> bool:
        return self._optimizers_made > 0

    def replica(self) -> int:
        """Which of DataParallel's replicas is running."""
        return torch.cuda.current_device() if self._is_replicating else 0

    def name_of(self, module: nn.Module) -> str | None:
        return self._registry.name_of(module)

    def root_of(self, called: nn.Module) -> tuple[str, nn.Module] | None:
        """The outermost module that has a method running, as a LightningModule has, or else the one that is called."""
        owners = [owner for frame in user_code.frames() if (owner := _module_running(frame)) is not None]
        root = models.unwrapped(owners[-1] if owners else called)
        if root not in self._roots:
            # Modules of one kind are told apart by what they hold, and then by the order in which they first run.
            held = sorted(name for name, _, _ in self.flat.tensors_of(root))
            kind = xxh3_64_hexdigest(repr(held).encode())[:6] if held else ""
            self._kinds[kind] += 1
            self._roots[root] = f"{type(root).__name__.removeprefix('FSDP')}#{kind}-{self._kinds[kind]}" if held else ""
        return (self._roots[root], root) if self._roots[root] else None

    def add(self, root: nn.Module, label: str) -> Iterator[tuple[str, Parameter, bool]]:
        """As `tensors_of`. The names of its modules and parameters are remembered as it is read."""
        for path, module in models.modules_of(root):
            self._registry.name_module(module, path.removesuffix(".") or type(module).__name__)
        for name, tensor, is_parameter in self.flat.tensors_of(root):
            if is_parameter:
                self._names.setdefault(tensor, f"{label}/{name}")
            yield name, tensor, is_parameter

    def parameters_of(self, optimizer: Optimizer) -> Iterator[tuple[str, Parameter]]:
        """One that no module holds is named by its place in the optimizer."""
        number = self.optimizers.get(optimizer, (0,))[0]
        for index, group in enumerate(self.flat.groups_of(optimizer)):
            for slot, parameter in enumerate(group):
                yield self._names.get(parameter) or f"{UNOWNED}{number}/param_groups[{index}][{slot}]", parameter

    def trained(self) -> list[tuple[str, Parameter]]:
        """The parameters of all optimizers."""
        return [each for optimizer in list(self.optimizers) for each in self.parameters_of(optimizer)]

    @shielded
    def _add_optimizer(self, optimizer: Optimizer) -> None:
        """Only those that one process makes too are numbered."""
        if (place := position.place()) and not optimizers.is_made_by_zero(user_code.frames()):
            self.context.sites.mark_setup()
            self._optimizers_made += 1
            self.optimizers[optimizer] = models.OptimizerInfo(self._optimizers_made, place)

    def _replicating(self, /, *args: Any, **kwargs: Any) -> hooks.After:
        self._is_replicating = True
        return lambda result: setattr(self, "_is_replicating", False)


def _module_running(frame: FrameType) -> nn.Module | None:
    """The module whose method this frame runs."""
    code = frame.f_code
    if not code.co_argcount or "." not in code.co_qualname:
        return None
    owner = frame.f_locals.get(code.co_varnames[0])
    if not isinstance(owner, nn.Module):
        return None
    return owner if any(code.co_qualname.startswith(f"{kind.__qualname__}.") for kind in type(owner).__mro__) else None


def _without_replicas(wrapper: DataParallel, /, *args: Any, **kwargs: Any) -> Any:
    if not wrapper.device_ids:
        return wrapper.module(*args, **kwargs)
    inputs, options = wrapper.scatter(args, kwargs, wrapper.device_ids[:1])
    return wrapper.module(*inputs[0], **options[0]) if inputs else wrapper.module()
