"""Gives each parameter a key that is the same in every launch of a process, and remembers what filled each tensor."""

import weakref
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from torch import nn

from instep.check.fake_cuda import interception
from instep.check.probes import position
from instep.check.scaling.layouts.probes.iterations import Iterations, LayoutProbe
from instep.check.scaling.probes import sites
from instep.instrument import fake_device, hooks, operations
from instep.instrument.journal import shielded
from instep.report.places import Place
from instep.torch_compat import model_parallel, modules

MADE = "_instep_made"  # a module's line and ordinal, as an attribute so that copies of the module have it too

_COPIES = {"to", "cuda", "cpu", "clone", "contiguous", "copy_", "cat", "pad", "float", "double", "half", "bfloat16"}
_MOST_FILLS = 50_000  # a script that makes more tensors before it trains is building a dataset


class ParameterKeys(LayoutProbe):
    """A key is the serial number of a module, and the parameter's name in it."""

    def __init__(self, iterations: Iterations) -> None:
        super().__init__(iterations)
        self.modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._serials = count()
        self._ordinals: Counter[tuple[str, Place | None]] = Counter()
        self._known: dict[int, tuple[torch.Tensor, str | None]] = {}

    def install(self) -> None:
        self.keep(hooks.on_made(nn.Module, self._made), hooks.on_call(nn.Module, "__setstate__", self._copied))

    def parameter(self, key: str) -> torch.Tensor:
        serial, _, name = key.partition(".")
        return modules.own_parameters(self.modules[int(serial)])[name]

    def key_of(self, parameter: torch.Tensor) -> str | None:
        """Also of the gathered parameter that FSDP puts in a module while that runs."""
        if id(parameter) not in self._known:
            self._known[id(parameter)] = parameter, None
            self._known |= {id(each): (each, key) for key, each in reversed(list(self._held()))}
        return self._known[id(parameter)][1]

    def _held(self) -> Iterator[tuple[str, torch.Tensor]]:
        for serial, module in list(self.modules.items()):
            own = modules.own_parameters(module) if vars(module) else {}
            yield from ((f"{serial}.{name}", each) for name, each in own.items() if each is not None)

    @shielded
    def _made(self, module: nn.Module) -> None:
        self.modules[next(self._serials)] = module
        origin = type(module).__name__, position.place()
        vars(module)[MADE] = origin[1], self._ordinals[origin]
        self._ordinals[origin] += 1

    def _copied(self, module: nn.Module, /, *args: Any) -> None:
        self.modules[next(self._serials)] = module


class Fills(LayoutProbe):
    """Which lines last wrote the values of each tensor that is made before training, through any copies."""

    def __init__(self, iterations: Iterations) -> None:
        super().__init__(iterations)
        self._stacks: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Place, ...]] = weakref.WeakKeyDictionary()
        self._left = _MOST_FILLS

    def install(self) -> None:
        self.keep(interception.observe(self._observe))

    def stack_of(self, tensor: torch.Tensor) -> tuple[Place, ...]:
        storage = storage_of(tensor)
        return () if storage is None else self._stacks.get(storage, ())

    def _observe(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        if self._left and isinstance(result, torch.Tensor) and not (self.iterations.has_begun or position.is_loading()):
            self._note(name, args, result)

    @shielded
    def _note(self, name: str, args: tuple[Any, ...], result: torch.Tensor) -> None:
        storage, given = storage_of(result), fake_device.tensors_in(args, {})
        is_view = not operations.is_in_place(name) and any(storage_of(each) is storage for each in given)
        if storage is None or is_view or name == "requires_grad_":
            return
        self._left -= 1
        if name in _COPIES or sites.caller().f_globals.get("__name__", "").startswith("torch.distributed"):
            self._stacks[storage] = next(filter(None, map(self.stack_of, given[::-1])), ())
        else:
            self._stacks[storage] = position.stack()


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    return fake_device.storage_of(model_parallel.plain_part(tensor))
