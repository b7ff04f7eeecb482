"""Describes the parameters that a process uses, as they are before its first step. One process also saves them."""

from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from instep.check.probes import position
from instep.check.scaling.layouts import events, weights
from instep.check.scaling.layouts.probes.iterations import Iterations, LayoutProbe
from instep.check.scaling.layouts.probes.parameters import MADE, Fills, ParameterKeys
from instep.instrument import hooks, models, sketches, steps, user_code
from instep.instrument.journal import shielded
from instep.instrument.tensors import array_of
from instep.torch_compat import model_parallel, modes, modules, sharding


class Survey(LayoutProbe):
    def __init__(self, iterations: Iterations, keys: ParameterKeys, fills: Fills, directory: Path) -> None:
        super().__init__(iterations)
        self.read: set[str] = set()  # the keys of parameters that an operation was given
        self._keys, self._fills, self._directory = keys, fills, directory
        self._registry = models.ModelRegistry(self.journal.fail)
        self._stages: dict[int, int | None] = {}  # by the id of each module that was called
        self._loaded_state = False

    def install(self) -> None:
        self.include(self._registry)
        self.keep(position.listen(forward=self._forward), hooks.on_module_call(self._call))
        self.keep(hooks.on_call(nn.Module, "load_state_dict", self._loading))
        self.iterations.before_step.append(self._describe)

    def _loading(self, /, *args: Any, **kwargs: Any) -> None:
        self._loaded_state = True

    @shielded
    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not steps.finished and (stage := model_parallel.running_stage(user_code.frames())) is not None:
            self._stages |= dict.fromkeys(map(id, module.modules()), stage)

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        if self.iterations.models.has_optimizer:
            self._stages.setdefault(id(module), None)

    @shielded
    def _describe(self, optimizer: torch.optim.Optimizer) -> None:
        if steps.finished:
            return
        optimizers = self.iterations.models.optimizers
        groups = (group for each in (optimizer, *optimizers) for group in each.param_groups)
        stepped = {id(each): each for group in groups for each in group["params"]}
        owned: set[int] = set()
        with modes.without_overrides():
            for root, fsdp_ranks, aliases in self._parameters(stepped.keys()):
                parameter = modules.own_parameters(aliases[0][1])[aliases[0][0].rpartition(".")[2]]
                owned.add(id(parameter))
                is_used = self._keys.key_of(parameter) in self.read or any(id(m) in self._stages for _, m in aliases)
                if (is_used or id(parameter) in stepped) and parameter.is_floating_point() and not parameter.is_meta:
                    held = self._described(parameter, aliases, fsdp_ranks)
                    is_trained = parameter.requires_grad and id(parameter) in stepped
                    self.journal.write(replace(held, root=root, is_used=is_used, is_trained=is_trained))
            has_others = any(each.grad is not None for key, each in stepped.items() if key not in owned)
        made_at = next((each.place for each in optimizers.values()), None)
        self.journal.write(events.LayoutSetup(made_at, has_others, self._loaded_state))

    def _parameters(self, stepped: Set[int]) -> Iterator[tuple[int, list[int], list[tuple[str, nn.Module]]]]:
        """Each one's root, FSDP's ranks, and its paths and modules. The root with most of the stepped ones names it."""
        alive = [each for each in self._keys.modules.values() if vars(each)]
        inner = {id(child) for each in alive for child in each.children()}
        roots = list(enumerate(each for each in alive if id(each) not in inner))
        found: dict[int, tuple[int, list[int], list[tuple[str, nn.Module]]]] = {}
        held = [{*map(id, root.parameters())} for _, root in roots]
        for number, root in sorted(roots, key=lambda pair: (-len(stepped & held[pair[0]]), -len(held[pair[0]]))):
            fsdp: dict[str, list[int]] = {}
            for path, module in models.modules_of(root):
                fsdp[path] = sharding.fsdp_ranks(module) or fsdp.get(path[: path[:-1].rfind(".") + 1], [])
                for name, each in modules.own_parameters(module).items():
                    if each is not None and not nn.parameter.is_lazy(each):
                        first_root, _, aliases = found.setdefault(id(each), (number, fsdp[path], []))
                        aliases += [(path + name, module)] * (first_root == number)
        yield from sorted(found.values(), key=lambda each: each[0])

    def _described(
        self, parameter: torch.Tensor, aliases: list[tuple[str, nn.Module]], fsdp_ranks: list[int]
    ) -> events.HeldParameter:
        key, module = self._keys.key_of(parameter), aliases[0][1]
        assert key, "each module that is alive has a serial number"
        array = array_of(model_parallel.plain_part(parameter))
        if self.config.reference:
            np.save(weights.path_of(self._directory, key), array)
        squares = np.square(array[array != 0], dtype=np.float64)
        made_at, ordinal = vars(module).get(MADE, (None, 0))
        wrapper = self._registry.wrapper_of(parameter)
        return events.HeldParameter(
            key=key,
            paths=tuple(path for path, _ in aliases),
            shape=tuple(parameter.shape),
            index=tuple(map(events.runs_of, model_parallel.local_indices(parameter))),
            sketch=sketches.sketch(array, events.IDENTITY_BUCKETS).tobytes(),
            is_constant=not array.size or bool(array.min() == array.max()),
            moments=(len(squares), float(squares.mean()), float(np.square(squares).mean()))
            if squares.size
            else (0, 0, 0),
            stage=self._stages.get(id(module)),
            owner=type(module).__name__.removeprefix("FSDP"),
            made_at=made_at,
            ordinal=ordinal,
            filled_at=self._fills.stack_of(parameter),
            mesh=model_parallel.mesh_ranks(parameter),
            shards=tuple(model_parallel.model_parallel_shards(parameter, fsdp_ranks)),
            wrapped_at=wrapper.place if wrapper else None,
        )
