"""Whose a parameter is: its name, the line that built it, and the wrapper that keeps it equal on several ranks."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook, register_module_parameter_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from instep.guard.events import Parameter
from instep.guard.in_rank import branches, hooks, journal
from instep.instrument import original_code, user_code
from instep.report.places import Place
from instep.torch_compat import c10d, ddp, dynamo


@dataclass
class Wrapper:
    """One DDP. Parameters are kept by id, since torch cannot swap a tensor that has a weak reference."""

    model: "weakref.ref[DistributedDataParallel]"
    place: Place | None
    group_name: str
    members: tuple[int, ...]
    names: dict[int, str]
    frozen: set[int]
    ignored: set[int]
    forwards: int = 0
    syncs: bool = True  # whether the last forward pass was outside `no_sync`
    sync_place: Place | None = None  # the last forward pass under `no_sync`, or past DDP
    no_sync_place: Place | None = None  # the last call of `no_sync`
    joining: bool = False
    _bypass_hook: RemovableHandle | None = None

    def look_for_bypass(self) -> None:
        """Note the next line that trains a part of the model. Only a job that steps without DDP gets this hook."""
        if not self._bypass_hook and not branches.has_compiled():
            self._bypass_hook = register_module_forward_pre_hook(hooks.probe(self._on_any_forward))

    def _on_any_forward(self, module: torch.nn.Module, args: object) -> None:
        model = self.model()
        parts = {id(part) for part in model.module.modules()} if model else {id(module)}
        if self._bypass_hook and id(module) in parts and torch.is_grad_enabled():
            self._bypass_hook.remove()
            frames = (frame for frame in user_code.frames() if user_code.is_user_file(frame.f_code.co_filename))
            outside = next((frame for frame in frames if id(frame.f_locals.get("self")) not in parts), None)
            self.sync_place = outside and user_code.place_of(outside)


wrappers: dict[int, Wrapper] = {}
on_training_forward: list[Callable[[DistributedDataParallel, Wrapper], object]] = []
_built: dict[int, tuple["weakref.ref[torch.nn.Module]", Place | None]] = {}
_optimizers: "weakref.WeakKeyDictionary[torch.optim.Optimizer, tuple[Place | None, bool]]" = weakref.WeakKeyDictionary()
_training = False


def install() -> None:
    hooks.around(ddp.WRAP_SEAM, _around_wrap)
    hooks.before(ddp.FORWARD_SEAM, _on_forward)
    hooks.before((DistributedDataParallel, "no_sync"), _on_no_sync)
    hooks.around((torch.optim.Optimizer, "__init__"), _around_optimizer)
    register_module_parameter_registration_hook(_on_parameter)


def wrapper_of(parameter: torch.Tensor) -> Wrapper | None:
    return next((each for each in reversed(wrappers.values()) if id(parameter) in each.names), None)


def name_of(leaf: torch.Tensor) -> str:
    wrapper = wrapper_of(leaf)
    return wrapper.names[id(leaf)] if wrapper else f"a tensor of shape {tuple(leaf.shape)}"


def origin_of(optimizer: torch.optim.Optimizer) -> tuple[Place | None, bool]:
    """Where an optimizer was made, and whether that was before training began."""
    return _optimizers.get(optimizer, (None, False))


def describe(parameters: Sequence[torch.Tensor]) -> list[Parameter]:
    known = {id(parameter): (name, place) for name, parameter, place in _registered()}
    inside = {
        id(parameter): (name, wrapper)
        for wrapper in wrappers.values()
        if (model := wrapper.model())
        for name, parameter in model.module.named_parameters()
    }
    described = []
    for parameter in parameters:
        name, made = known.get(id(parameter), ("", None))
        name, wrapper = inside.get(id(parameter), (name, None))
        frozen = bool(wrapper and id(parameter) in wrapper.frozen)
        described.append(Parameter(name, parameter.numel(), made, wrapper.place if wrapper else None, frozen))
    return described


def _registered() -> Iterator[tuple[str, torch.Tensor, Place | None]]:
    for reference, place in list(_built.values()):
        if (module := reference()) is not None:
            for name, parameter in module.named_parameters(recurse=False):
                yield f"{type(module).__name__}.{name}", parameter, place


@dynamo.never_compile
def _on_parameter(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
    if not dynamo.is_tracing() and id(module) not in _built:
        _note_built(module)


@dynamo.never_compile
@journal.shielded
def _note_built(module: torch.nn.Module) -> None:
    key, built = id(module), _built
    outside = next((place for place in user_code.user_stack() if not place.function.endswith(".__init__")), None)
    built[key] = weakref.ref(module, lambda _: built.pop(key, None)), outside


def _around_wrap(original: Callable[..., None], model: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    _on_wrap(model)


@hooks.probe
def _on_wrap(model: DistributedDataParallel) -> None:
    key, registry, managed = id(model), wrappers, ddp.managed(model)
    names = {id(parameter): name for name, parameter in model.module.named_parameters()}
    registry[key] = Wrapper(
        model=weakref.ref(model, lambda _: registry.pop(key, None)),
        place=user_code.user_place(),
        group_name=model.process_group.group_name,
        members=c10d.members(model.process_group) or (),
        names=names,
        frozen={id(each) for each in managed if not each.requires_grad},
        ignored=names.keys() - map(id, managed),
    )


def _on_forward(model: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
    global _training
    if original_code.registry.has_swapped:  # a framework's loop has no marker that would do this
        original_code.registry.restore()
    if (wrapper := wrappers.get(id(model))) and torch.is_grad_enabled():
        _training = True
        wrapper.joining = ddp.is_joining(model)
        wrapper.forwards += 1
        wrapper.syncs = model.require_backward_grad_sync
        if not wrapper.syncs:
            wrapper.sync_place = wrapper.no_sync_place or user_code.user_place()
        for listener in on_training_forward:
            listener(model, wrapper)


def _on_no_sync(model: DistributedDataParallel) -> None:
    if wrapper := wrappers.get(id(model)):
        wrapper.no_sync_place = user_code.user_place()


def _around_optimizer(original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if not dynamo.is_tracing():
        _on_optimizer(optimizer)


@dynamo.never_compile
@journal.shielded
def _on_optimizer(optimizer: torch.optim.Optimizer) -> None:
    _optimizers[optimizer] = user_code.user_place(), not _training
