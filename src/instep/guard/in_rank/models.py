"""What the guard knows of models beyond the registry: where their modules were built, and how each DDP is used."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.nn.modules.module import register_module_forward_pre_hook, register_module_parameter_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from instep.guard.events import Parameter
from instep.guard.in_rank import branches
from instep.instrument import hooks, user_code
from instep.instrument.journal import OnFailure, shielded
from instep.instrument.models import DdpInfo, ModelRegistry
from instep.instrument.probe import Probe
from instep.report.places import Place
from instep.torch_compat import ddp


@dataclass
class DdpActivity:
    model: "weakref.ref[DistributedDataParallel]"
    place: Place | None
    group_name: str
    ranks: tuple[int, ...]
    on_failure: OnFailure
    forwards: int = 0
    syncs: bool = True  # whether the last forward pass was outside `no_sync`
    sync_place: Place | None = None  # what put the last forward pass under `no_sync`, or called the model past DDP
    no_sync_place: Place | None = None  # the last call of `no_sync`
    joining: bool = False
    _bypass_hook: RemovableHandle | None = None

    def look_for_bypass(self) -> None:
        """Note the next line that trains a part of the model. Only a job that steps without DDP gets this hook."""
        if not self._bypass_hook and not branches.has_compiled():
            self._bypass_hook = register_module_forward_pre_hook(shielded(self._on_any_forward, self.on_failure))

    def _on_any_forward(self, module: torch.nn.Module, args: object) -> None:
        model = self.model()
        parts = {id(part) for part in model.module.modules()} if model else {id(module)}
        if self._bypass_hook and id(module) in parts and torch.is_grad_enabled():
            self._bypass_hook.remove()
            frames = user_code.user_frames()
            outside = next((frame for frame in frames if id(frame.f_locals.get("self")) not in parts), None)
            self.sync_place = outside and user_code.place_of(outside)


class ModelTracker(Probe):
    def __init__(self, on_failure: OnFailure) -> None:
        super().__init__(on_failure)
        self.registry = ModelRegistry(on_failure)
        self._activities: weakref.WeakKeyDictionary[DdpInfo, DdpActivity] = weakref.WeakKeyDictionary()
        self._built: dict[int, tuple[weakref.ref[torch.nn.Module], Place | None]] = {}
        self._made_late: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._is_training = False

    def install(self) -> None:
        self.registry.install()
        self.keep(
            self.registry,
            hooks.on_optimizer_made(self._on_optimizer),
            hooks.on_call(DistributedDataParallel, "no_sync", self._on_no_sync),
            register_module_parameter_registration_hook(self._on_parameter),
        )

    def activity_of(self, info: DdpInfo) -> DdpActivity:
        if not (activity := self._activities.get(info)):
            activity = DdpActivity(info.model, info.place, info.group_name, info.ranks, self.fail)
            self._activities[info] = activity
        return activity

    def note_forward(self, model: DistributedDataParallel) -> DdpActivity | None:
        """For a forward pass that computes gradients."""
        if not (info := self.registry.wrappers.get(id(model))):
            return None
        activity, self._is_training = self.activity_of(info), True
        activity.joining = ddp.is_joining(model)
        activity.forwards += 1
        activity.syncs = model.require_backward_grad_sync
        if not activity.syncs:
            activity.sync_place = activity.no_sync_place or user_code.user_place()
        return activity

    def name_of(self, leaf: torch.Tensor) -> str:
        info = self.registry.wrapper_of(leaf)
        return info.names[id(leaf)] if info else f"a tensor of shape {tuple(leaf.shape)}"

    def origin_of(self, optimizer: Optimizer) -> tuple[Place | None, bool]:
        """Where an optimizer was made, and whether that was before training began."""
        info = self.registry.optimizers.get(optimizer)
        return (info.place, optimizer not in self._made_late) if info else (None, False)

    def describe(self, parameters: Sequence[torch.Tensor]) -> list[Parameter]:
        known = {id(parameter): (name, place) for name, parameter, place in self._registered()}
        inside = {
            id(parameter): (name, info)
            for info in list(self.registry.wrappers.values())
            if (model := info.model())
            for name, parameter in model.module.named_parameters()
        }
        described = []
        for parameter in parameters:
            name, made = known.get(id(parameter), ("", None))
            name, info = inside.get(id(parameter), (name, None))
            frozen = bool(info and id(parameter) in info.frozen)
            described.append(Parameter(name, parameter.numel(), made, info.place if info else None, frozen))
        return described

    def _registered(self) -> Iterator[tuple[str, torch.Tensor, Place | None]]:
        for reference, place in list(self._built.values()):
            if (module := reference()) is not None:
                for name, parameter in module.named_parameters(recurse=False):
                    yield f"{type(module).__name__}.{name}", parameter, place

    @shielded
    def _on_parameter(self, module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        key, built = id(module), self._built
        if key not in built:
            outside = next(
                (place for place in user_code.user_stack() if not place.function.endswith(".__init__")), None
            )
            built[key] = weakref.ref(module, lambda _: built.pop(key, None)), outside

    @shielded
    def _on_no_sync(self, model: DistributedDataParallel) -> None:
        if info := self.registry.wrappers.get(id(model)):
            self.activity_of(info).no_sync_place = user_code.user_place()

    @shielded
    def _on_optimizer(self, optimizer: Optimizer) -> None:
        if self._is_training:
            self._made_late.add(optimizer)
