"""State that shards change and that is no parameter or buffer of the model: other modules', and plain attributes."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from instep.exact.errors import ExactError, some
from instep.library import generators, nested
from instep.library.fingerprint import fingerprint
from instep.library.rng_state import RngState
from instep.torch_compat import training as internals
from instep.torch_compat.modules import own_buffers

_NUMBERS = (int, float, bool)


class ExternalState:
    """Buffers of other modules are watched like the model's.

    A plain attribute that changes may be a cache or a log, so its module is tested in the next shard loop: a copy is
    called twice on one input, and must give one output.
    """

    def __init__(self, model: nn.Module, is_ignored: Callable[[str], bool], device: torch.device) -> None:
        self._model, self._is_ignored, self._device = model, is_ignored, device
        self._buffers: list[tuple[str, dict[str, Any], str, Tensor, int, str]] = []
        self._attributes: list[tuple[str, nn.Module, dict[str, Any]]] = []
        self._changed_modules: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()
        self._tested: WeakSet[nn.Module] = WeakSet()
        self._hooks: list[RemovableHandle] = []

    def begin(self, others: Mapping[nn.Module, str], compare_values: bool) -> None:
        self._buffers = [
            (f"{prefix}.{name}", table, name, each, internals.writes(each), fingerprint(each) if compare_values else "")
            for module, prefix in others.items()
            for table in [own_buffers(module)]
            for name, each in table.items()
            if _is_plain(each)
        ]
        if self._changed_modules:
            self._hooks = [
                module.register_forward_pre_hook(partial(self._test, names), with_kwargs=True)
                for module, names in self._changed_modules.items()
            ]
        if compare_values:
            named = [*self._model.named_modules(), *((name, module) for module, name in others.items())]
            self._attributes = [(name, each, _marks(each)) for name, each in named if _can_be_tested(each)]

    def end(self) -> None:
        changed = [each[0] for each in self._buffers if _has_changed(*each[1:]) and not self._is_ignored(each[0])]
        attributes = self._attributes
        self.release()
        if changed:
            raise ExactError(
                f"{some(changed)} changed while a shard ran, in a module that Exact was not given. Each rank would see "
                "only its own shards' changes: pass the module too, as in Exact([model, teacher]), or call its eval(). "
                "If the buffer changes no result, pass its name in Exact(ignore_buffers=[...])"
            )
        for prefix, module, before in attributes:
            names = [
                f"{prefix}.{name}".lstrip(".") for name, mark in _marks(module).items() if before.get(name) != mark
            ]
            if module not in self._tested and (names := [name for name in names if not self._is_ignored(name)]):
                self._changed_modules[module] = names

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()
            self._changed_modules.clear()
        self._buffers, self._attributes, self._hooks = [], [], []

    def _test(self, names: list[str], module: nn.Module, args: Any, kwargs: Any) -> None:
        if internals.is_tracing() or module in self._tested:
            return
        self._tested.add(module)
        outputs = []
        with suppress(Exception):  # what cannot be copied, or called so, cannot be tested
            first, second = _copy(module), _copy(module)
            outputs = [self._call(each, module, args, kwargs) for each in (first, second, second)]
        if outputs and outputs[0] == outputs[1] != outputs[2]:
            raise ExactError(
                f"{some(names)} changed while a shard ran, and its module then gives a different output for the same "
                "input. Each rank would see only its own shards' changes: update it between steps, from values that "
                "all ranks have. If it changes no result, pass its name in Exact(ignore_buffers=[...])"
            )

    def _call(self, duplicate: nn.Module, module: nn.Module, args: Any, kwargs: Any) -> str:
        """The fingerprint of a copy's output, given the module's buffers and the generators as they are."""
        gpus = [self._device] * (self._device.type == "cuda")
        with (
            RngState.capture(devices=False),
            torch.random.fork_rng(gpus, enabled=bool(gpus)),
            generators.borrowed(generators.used_by(duplicate)),
            torch.no_grad(),
            # Or the shard would reuse weights that autocast converted here, without gradients.
            torch.autocast(
                self._device.type, enabled=torch.is_autocast_enabled(self._device.type), cache_enabled=False
            ),
        ):
            for own, original in zip(duplicate.buffers(), module.buffers(), strict=True):
                own.copy_(original)
            inputs = nested.tensors((args, kwargs))
            args, kwargs = copy.deepcopy((args, kwargs), {id(each): each.detach().clone() for each in inputs})
            outputs = nested.tensors(duplicate.forward(*args, **kwargs))
        # A single number from inputs without gradients is a meter's.
        learns = any(each.requires_grad for each in (*inputs, *module.parameters()))
        return fingerprint([each for each in outputs if each.numel() > 1 or (learns and len(outputs) == 1)])


def _is_plain(value: object) -> bool:
    return type(value) is Tensor and not value.is_meta


def _has_changed(table: dict[str, Any], name: str, before: Tensor, writes: int, digest: str) -> bool:
    if (now := table.get(name)) is before:
        return internals.writes(before) != writes or (digest != "" and digest != fingerprint(before))
    # Another shape or dtype is a cache that has grown, or a module that has been converted.
    alike = now is not None and _is_plain(now) and (now.shape, now.dtype) == (before.shape, before.dtype)
    return alike and fingerprint(now) != fingerprint(before)


def _can_be_tested(module: nn.Module) -> bool:
    """torch's own modules keep nothing in attributes, and a `forward` set on the object would call the original."""
    return (
        not type(module).__module__.startswith("torch.")
        and "forward" not in vars(module)
        and module.__hash__ is not None
    )


def _marks(module: nn.Module) -> dict[str, Any]:
    """Tensors with a graph are left out: they cannot be used again after its backward pass."""
    return {
        name: repr(value) if type(value) in _NUMBERS else fingerprint(value)
        for name, value in vars(module).items()
        if name != "training" and (type(value) in _NUMBERS or (_is_plain(value) and value.grad_fn is None))
    }


def _copy(module: nn.Module) -> nn.Module:
    """With the same parameters, and without hooks."""
    shared: dict[int, Any] = {id(each): each for each in module.parameters()}
    for part in module.modules():
        shared |= {id(table): type(table)() for table in internals.hook_tables(part)}
        shared |= {
            id(each): each.detach().clone()
            for each in nested.tensors(vars(part), nested.children)
            if each.grad_fn is not None
        }
        if "forward" in vars(part):
            raise TypeError("this `forward` would call the original")
    return copy.deepcopy(module, shared)
