"""Digests of the state whose meaning is known: weights, optimizers, schedulers, loss scalers, and copies of a model."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from instep.check.probes import contents, journal, position
from instep.check.resume import events
from instep.check.resume.probes.variables import Search, Slot, items_of
from instep.instrument import fake_device, hooks, models
from instep.instrument.journal import shielded
from instep.instrument.probe import Probe
from instep.report.places import Place
from instep.torch_compat import modules, sharding

_AHEAD = 0, 1, 10, 100, 1_000  # steps at which a schedule that is a function is read
_SCHEDULED = "lr", "momentum", "betas", "weight_decay"


class PieceProbe(Probe):
    def __init__(self, on_load: Callable[[], None]) -> None:
        super().__init__(journal.fail)
        self._on_load = on_load
        self._made: weakref.WeakKeyDictionary[Any, tuple[int, Place | None]] = weakref.WeakKeyDictionary()
        self._count = 0
        self._loaded: dict[int, Place | None] = {}  # by id
        self._late: set[int] = set()
        self._digests: dict[int, int] = {}  # by id, of the tensors of one reading

    def install(self) -> None:
        for kind in (Optimizer, lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau, torch.amp.GradScaler):
            self.keep(hooks.on_made(kind, self._add))
        schedulers = {each for each in vars(lr_scheduler).values() if isinstance(each, type)}
        for owner in {nn.Module, Optimizer, torch.amp.GradScaler, *schedulers}:
            if "load_state_dict" in vars(owner):
                self.keep(hooks.on_call(owner, "load_state_dict", self._loading))

    def settings_of(self, optimizer: Optimizer) -> events.OptimizerSettings:
        values = {}
        for number, group in enumerate(optimizer.param_groups):
            for name in _SCHEDULED:
                value = group[name][0] if isinstance(group.get(name), tuple | list) else group.get(name)
                if isinstance(value, int | float | torch.Tensor):
                    values[f"param_groups[{number}][{name!r}]"] = float(value)
        self._add(optimizer)
        return events.OptimizerSettings(str(self._made[optimizer][0]), values)

    def read(self, found: Search) -> list[events.StatePiece]:
        for each in found.optimizers:  # one that was unpickled has had no `__init__`
            self._add(each)
        self._digests = {}
        made = list(self._made)
        optimizers = [each for each in made if isinstance(each, Optimizer)]
        trained = {id(each): each for optimizer in optimizers for each in _parameters(optimizer)}
        roots = _outermost(found.modules)
        names = {id(tensor): name for slot in roots for name, tensor, _ in models.tensors_of(slot.value)}
        largest = max((each.shape for each in trained.values()), key=lambda shape: (shape.numel(), shape), default=None)
        pieces = [piece for each in optimizers for piece in self._of_optimizer(each, names, largest)]
        pieces += [self._of_module(slot, trained, largest) for slot in roots]
        shapes = {each.shape for each in trained.values()}
        held = {_storage(tensor) for slot in roots for _, tensor, _ in models.tensors_of(slot.value)}
        for slot in found.containers:
            parts = {str(key): each for key, each in items_of(slot.value) if isinstance(each, torch.Tensor)}
            if shapes <= {each.shape for each in parts.values()} and held.isdisjoint(map(_storage, parts.values())):
                pieces.append(self._of_tensors("tensors", slot, parts, largest))
        for each in made:
            if isinstance(each, torch.amp.GradScaler):
                pieces.append(self._piece("scaler", each, each.state_dict()))
            elif isinstance(each, lr_scheduler.ReduceLROnPlateau):
                state = {name: float(getattr(each, name)) for name in ("best", "num_bad_epochs", "cooldown_counter")}
                pieces.append(self._piece("plateau", each, state))
            elif isinstance(each, lr_scheduler.LRScheduler):
                pieces.append(self._piece("scheduler", each, _position_of(each)))
        return pieces

    @shielded
    def _add(self, made: Any) -> None:
        if made not in self._made:
            self._made[made] = self._count, position.place()
            self._count += 1
            if id(getattr(made, "optimizer", made)) in self._loaded:
                self._late.add(id(made))

    @shielded
    def _loading(self, owner: Any, /, *args: Any, **kwargs: Any) -> None:
        self._loaded[id(models.unwrapped(owner) if isinstance(owner, nn.Module) else owner)] = position.place()
        if isinstance(owner, nn.Module):
            self._loaded[id(next(owner.parameters(), None))] = position.place()
        self._on_load()

    def _piece(self, kind: events.PieceKind, owner: Any, parts: dict[str, Any]) -> events.StatePiece:
        made, loaded = self._made[owner][1], self._loaded.get(id(owner))
        return events.StatePiece(kind, type(owner).__name__, parts, made, loaded, is_late=id(owner) in self._late)

    def _of_optimizer(self, optimizer: Optimizer, names: dict[int, str], largest: Any) -> Iterator[events.StatePiece]:
        (number, made), parameters = self._made[optimizer], _parameters(optimizer)
        weights: dict[str, int | float] = {}
        for index, each in enumerate(parameters):
            name = names.get(id(each), f"parameter {index}")
            weights[f"{name} ({index})" if name in weights else name] = self._digest(each)
        loaded = next(filter(None, (self._loaded.get(id(each)) for each in parameters)), None)
        yield events.StatePiece("weights", str(number), weights, made, loaded, self._likeness(parameters, largest))
        state = defaultdict(list)
        for holder in (optimizer, *(each for each in vars(optimizer).values() if isinstance(each, Optimizer))):
            for parameter, values in holder.state.items():
                for name, value in values.items() if isinstance(values, dict) else ():
                    state[str(name)].append((self._digest(parameter), self._digest(value)))
        parts: dict[str, int | float] = {name: contents.digest_of(repr(sorted(each))) for name, each in state.items()}
        yield events.StatePiece("optimizer", str(number), parts, made, self._loaded.get(id(optimizer)))

    def _of_module(self, slot: Slot, trained: dict[int, Any], largest: Any) -> events.StatePiece:
        """FSDP shows a parameter whole or in shards, by what ran last, so its own are read from the optimizer."""
        model, inner = models.unwrapped(slot.value), list(slot.value.modules())
        is_sharded = any(map(sharding.fsdp_ranks, inner))
        parts = {
            name: tensor
            for name, tensor in modules.persistent_state(model)
            if id(tensor) not in trained and not (is_sharded and isinstance(tensor, nn.Parameter))
        }
        modes = {
            "modules in eval mode": sum(not each.training for _, each in models.modules_of(model)),
            "frozen parameters": 0 if is_sharded else sum(not each.requires_grad for each in model.parameters()),
        }
        return self._of_tensors("module", slot, parts, largest, modes, self._loaded.get(id(model)))

    def _of_tensors(
        self,
        kind: events.PieceKind,
        slot: Slot,
        tensors: dict[str, torch.Tensor],
        largest: Any,
        modes: dict[str, int] | None = None,
        loaded: Place | None = None,
    ) -> events.StatePiece:
        tensors = {name: each for name, each in tensors.items() if not nn.parameter.is_lazy(each)}
        parts: dict[str, int | float] = {name: self._digest(each) for name, each in tensors.items()}
        likeness = self._likeness(tensors.values(), largest)
        return events.StatePiece(kind, slot.variable.name, parts, None, loaded, likeness, modes or {}, slot.variable)

    def _likeness(self, tensors: Iterable[torch.Tensor], largest: Any) -> int:
        digests = sorted(self._digest(each) for each in tensors if each.shape == largest)
        return contents.digest_of(digests) if digests else 0

    def _digest(self, value: Any) -> int:
        """A count is the same as a number and as a tensor on any device, which loading may turn it into."""
        if isinstance(value, int | float) or (type(value) is torch.Tensor and not value.ndim and not value.is_meta):
            return contents.digest_of(complex(value).__repr__())
        if not isinstance(value, torch.Tensor):
            return contents.digest_of(contents.tensors(value))
        if id(value) not in self._digests:
            self._digests[id(value)] = contents.digest_of(value)
        return self._digests[id(value)]


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    """DeepSpeed's stage 3 fills the groups only for a step."""
    listed = [each for group in optimizer.param_groups for each in group["params"]]
    found = listed or [each for each in optimizer.state if isinstance(each, torch.Tensor)]
    return [each for each in found if not nn.parameter.is_lazy(each)]


def _outermost(slots: list[Slot]) -> list[Slot]:
    """Each model once, and no part of one."""
    unwrapped = {id(models.unwrapped(slot.value)): slot for slot in reversed(slots)}
    inner = {id(each) for slot in unwrapped.values() for path, each in models.modules_of(slot.value) if path}
    return [slot for key, slot in unwrapped.items() if key not in inner][::-1]


def _storage(tensor: torch.Tensor) -> int:
    storage = None if nn.parameter.is_lazy(tensor) else fake_device.storage_of(sharding.local_part(tensor))
    return (storage is not None and storage.data_ptr()) or id(tensor)


def _position_of(scheduler: Any) -> dict[str, int | float]:
    """What decides its later rates. A script may make up for a count that starts again by shifting the schedule."""
    done = scheduler.last_epoch
    if isinstance(scheduler, lr_scheduler.LambdaLR | lr_scheduler.MultiplicativeLR):
        return {f"factor {number} in {ahead} steps": _factor(function, done + ahead)
                for number, function in enumerate(scheduler.lr_lambdas) for ahead in _AHEAD}  # fmt: skip
    if type(scheduler) is lr_scheduler.ExponentialLR:
        return {}
    if type(scheduler) is lr_scheduler.StepLR:
        return {"steps to the next decay": scheduler.step_size - done % scheduler.step_size}
    if type(scheduler) is lr_scheduler.MultiStepLR:
        return {
            "steps to the next decay": min((each - done for each in scheduler.milestones if each > done), default=0)
        }
    return {"last_epoch": done}


def _factor(function: Callable[[int], Any], step: int) -> float:
    try:
        return float(function(step))
    except Exception:  # it is not defined past the end of the job
        return 0.0
