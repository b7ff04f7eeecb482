"""What the guard knows of models beyond the registry: where their modules were built, and how each DDP is used."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import NamedTuple

import torch
import wrapt
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_forward_pre_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from instep.guard.events import Parameter
from instep.guard.in_rank import branches
from instep.instrument import hooks, steps, user_code
from instep.instrument.journal import OnFailure, shielded
from instep.instrument.models import DdpInfo, ModelRegistry, modules_of
from instep.instrument.probe import Probe
from instep.report.places import Place
from instep.torch_compat import ddp, modules, sharding


def running_module(frame: FrameType, method: str = "forward") -> torch.nn.Module | None:
    """The module whose method of that name a frame runs."""
    owner = frame.f_locals.get("self") if frame.f_code.co_name == method else None
    return owner if isinstance(owner, torch.nn.Module) else None


def _holds_only(outer: torch.nn.Module | None, part: torch.nn.Module, wrapper: torch.nn.Module | None) -> bool:
    """Whether a module has a part of a wrapped model in it without the wrapper, as a base model has its adapters."""
    held = set() if outer is None else {*map(id, outer.modules())}
    return id(part) in held and id(wrapper) not in held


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
            frames = list(user_code.user_frames())
            inside = [
                at
                for at, frame in enumerate(frames)
                if id(frame.f_locals.get("self")) in parts or _holds_only(running_module(frame), module, model)
            ]
            # Functions that are no methods may lie between one `forward` and the next.
            first = next((at for at in range(len(frames)) if at not in inside), len(frames))
            outside = frames[max([first, *(at + 1 for at in inside if running_module(frames[at]) is not None)]) :]
            self.sync_place = user_code.place_of(outside[0]) if outside else None


class _Built(NamedTuple):
    module: "weakref.ref[torch.nn.Module]"
    assigned: dict[str, Place | None]  # by the name of each of its tensors
    made: Place | None = None  # outside the constructor of any module
    defined: Place | None = None  # outside its own


class ModelTracker(Probe):
    def __init__(self, on_failure: OnFailure) -> None:
        super().__init__(on_failure)
        self.registry = ModelRegistry(on_failure)
        self._activities: weakref.WeakKeyDictionary[DdpInfo, DdpActivity] = weakref.WeakKeyDictionary()
        self._built: dict[int, _Built] = {}  # the modules that were given a parameter or a buffer
        self._parents: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._to_local: dict[object, Place | None] = {}  # by a DTensor's id, and by its shape, as FSDP makes another
        self._made_late: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._is_training = False

    def install(self) -> None:
        self.registry.install()
        self.keep(
            self.registry,
            hooks.on_optimizer_made(self._on_optimizer),
            hooks.on_call(DistributedDataParallel, "no_sync", self._on_no_sync),
            register_module_parameter_registration_hook(self._on_tensor),
            register_module_buffer_registration_hook(self._on_tensor),
            register_module_module_registration_hook(self._on_child),
        )
        wrapt.register_post_import_hook(self._watch_dtensors, sharding.DTENSOR_MODULE)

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

    def made_at(self, module: torch.nn.Module) -> Place | None:
        return built.defined if (built := self._built.get(id(module))) else None

    def models_of(self, optimizer: Optimizer) -> list[torch.nn.Module]:
        """The outermost modules that hold its parameters, other than those of a DDP."""
        if steps.engine is not None:
            return [steps.engine]
        held = (each for group in optimizer.param_groups for each in group["params"])
        wanted = {id(each) for each in held if not self.registry.wrapper_of(each)}
        return [root for root in (self._roots() if wanted else ()) if not wanted.isdisjoint(map(id, root.parameters()))]

    def owners(self) -> dict[int, tuple[str, torch.nn.Module]]:
        """By id, the path of each parameter in its model, and its module."""
        return {
            id(parameter): (path + name, module)
            for root in self._roots()
            for path, module in reversed(list(modules_of(root)))  # one that is shared gets its first path
            for name, parameter in modules.own_parameters(module).items()
        }

    def master_copies(self, held: Sequence[torch.Tensor]) -> set[int]:
        """Which of an optimizer's tensors stand in for parameters of their shapes that it does not hold."""
        ids, parameters = {*map(id, held)}, {id(each): each for root in self._roots() for each in root.parameters()}
        bare = {index for index, each in enumerate(held) if id(each) not in parameters}
        others = (each for key, each in parameters.items() if bare and key not in ids and each.requires_grad)
        shapes = {
            each.shape
            for each in others
            if not torch.nn.parameter.is_lazy(each) and ddp.local(each) is each and not ddp.is_flat_shard(each)
        }
        return bare if all(held[index].shape in shapes for index in bare) else set()

    def describe(self, parameters: Sequence[torch.Tensor], by_path: bool = False) -> list[Parameter]:
        """Each is named by its path. Unless `by_path`, a model's own parameter has the model's class before it."""
        inside = {
            id(parameter): (name, info)
            for info in list(self.registry.wrappers.values())
            if (model := info.model())
            for name, parameter in model.module.named_parameters()
        }
        owners, described = self.owners(), []
        for parameter in parameters:
            name, module = owners.get(id(parameter), ("", None))
            attribute = name.rpartition(".")[2]
            if module is not None and not by_path and "." not in name:
                name = f"{type(module).__name__}.{name}"
            name, info = inside.get(id(parameter), (name, None))
            each = Parameter(name, parameter.numel(), None, info.place if info else None, is_matrix=parameter.ndim > 1)
            each.frozen_at_wrap = bool(info and id(parameter) in info.frozen)
            if built := self._built.get(id(module)):
                each.made, each.defined, each.assigned = built.made, built.defined, built.assigned.get(attribute)
            if sharding.is_dtensor(parameter):
                each.to_local = self._to_local.get(id(parameter)) or self._to_local.get(parameter.shape)
            described.append(each)
        return described

    def _roots(self) -> list[torch.nn.Module]:
        """A module that was copied was never built, but is found through the one that it was put into."""
        built = {key: module for key, each in list(self._built.items()) if (module := each.module()) is not None}
        known = [*(built | dict(self._parents)).values()]
        inner = {id(child) for module in known for child in module.children()}
        return [module for module in known if id(module) not in inner]

    @shielded
    def _on_tensor(self, module: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
        key, built = id(module), self._built
        if key not in built:
            stack, own = user_code.user_stack(), {f"{kind.__qualname__}.__init__" for kind in type(module).__mro__}
            outside = (frame for frame in user_code.user_frames() if running_module(frame, "__init__") is None)
            made = next(map(user_code.place_of, outside), None)
            defined = next((place for place in stack if place.function not in own), None)
            built[key] = _Built(weakref.ref(module, lambda _: built.pop(key, None)), {}, made, defined)
        if name not in built[key].assigned:
            built[key].assigned[name] = user_code.user_place()

    @shielded
    def _on_child(self, module: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
        self._parents[id(module)] = module

    @shielded
    def _watch_dtensors(self, package: ModuleType) -> None:
        if self.is_installed:
            self.keep(hooks.on_call(package.DTensor, "to_local", self._on_to_local))

    def _on_to_local(self, tensor: torch.Tensor, /, *args: object, **kwargs: object) -> None:
        if not steps.finished and kwargs.get("grad_placements") is None:
            self._note_to_local(tensor)

    @shielded
    def _note_to_local(self, tensor: torch.Tensor) -> None:
        caller = hooks.caller()
        is_users = caller and user_code.is_user_file(caller.f_code.co_filename)
        if is_users and torch.is_grad_enabled() and tensor.requires_grad and tensor.is_leaf:
            self._to_local[id(tensor)] = self._to_local[tensor.shape] = user_code.user_place()

    @shielded
    def _on_no_sync(self, model: DistributedDataParallel) -> None:
        if info := self.registry.wrappers.get(id(model)):
            self.activity_of(info).no_sync_place = user_code.user_place()

    @shielded
    def _on_optimizer(self, optimizer: Optimizer) -> None:
        if self._is_training:
            self._made_late.add(optimizer)
