"""Records parameters and buffers at each step, and puts them back in a replay.

Each step is then compared from the same weights, and one step's rounding never reaches the next.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn
from xxhash import xxh3_64

from instep.check.probes import position
from instep.check.scaling import events
from instep.check.scaling.probes.context import ProbeContext, ScalingProbe
from instep.check.scaling.probes.flat_parameters import Parameter, weights_of
from instep.check.scaling.probes.models import UNOWNED, ModelLabels
from instep.instrument import steps
from instep.instrument.journal import shielded
from instep.instrument.tensors import array_of, fill
from instep.torch_compat import observing, sharding
from instep.torch_compat.flat_parameters import FlatPart

Named = Iterable[tuple[str, Parameter, bool]]


class WeightReplay(ScalingProbe):
    def __init__(self, context: ProbeContext, models: ModelLabels) -> None:
        super().__init__(context)
        self._models = models
        self._done: set[tuple[int, str]] = set()
        self._stored: set[int] = set()
        self._parts = cache(self._read_parts)

    def install(self) -> None:
        self.keep(position.listen(forward=self._forward))
        self.keep(steps.listen(after=self._stepped))

    @shielded
    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        models, mode = self._models, "training" if torch.is_grad_enabled() else "no_grad"
        if found := models.root_of(module):
            label, root = found
            self._sync(steps.finished, f"{mode} {label}", models.add(root, label), required=mode == "training")
        if not steps.finished and models.has_optimizer and mode == "training":
            self._sync(
                0, "unowned", ((name, each, False) for name, each in models.trained() if name.startswith(UNOWNED))
            )

    @shielded
    def _stepped(self, optimizer: torch.optim.Optimizer) -> None:
        """A parameter may be used before any module runs."""
        if steps.finished + 1 < self.config.steps:
            self._sync(
                steps.finished + 1, "stepped", ((*each, False) for each in self._models.parameters_of(optimizer))
            )

    def _sync(self, step: int, moment: str, named: Named, required: bool = False) -> None:
        if (step, moment) in self._done:
            return
        self._done.add((step, moment))
        plain = [(name, tensor, weights_of(tensor), trained) for name, tensor, trained in named]
        plain = [each for each in plain if _is_readable(each[2].local)]
        # A parameter that no optimizer holds may be a rank's own, as a moving average made before DDP's broadcast is.
        held = {id(each) for _, each in self._models.trained()}
        if self.config.role == "record":
            parts = [
                self._record(name, shard, trained and tensor.requires_grad and id(tensor) in held)
                for name, tensor, shard, trained in plain
            ]
            return self.journal.write(events.Weights(step, moment, parts))
        for name, tensor, shard, trained in plain:
            is_flat = isinstance(tensor, FlatPart)
            array = self._read(step, moment, name, tuple(tensor.shape), whole=is_flat or self.config.reference)
            if isinstance(tensor, FlatPart) and array is not None and array.size == tensor.numel():
                _fill_flat(tensor, shard, array.reshape(-1))
            elif array is not None and array.shape == tuple(shard.local.shape):
                fill(shard.local, array)
            elif trained and required and (self.config.reference or id(tensor) in held):
                reason = f"the script builds another model for one process: `{name}` is not the same"
                return self.journal.once(events.LaunchUnusable(reason))

    def _record(self, name: str, shard: sharding.Shard, trained: bool) -> events.TensorPart:
        array = array_of(shard.local)
        hasher = xxh3_64(repr(array.shape).encode())
        hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        digest = hasher.intdigest()
        # Replicas are equal, or no step is compared, so the first rank keeps them for all.
        is_replica = position.rank() and shard.start is None and isinstance(shard.local, nn.Parameter)
        if digest not in self._stored and not is_replica:
            self._stored.add(digest)
            self.context.writer.store(f"weights {digest}", array, counted=False)
        return events.TensorPart(name, digest, shard.start, trained)

    def _read_parts(self, rank: int) -> dict[tuple[int, str], dict[str, events.TensorPart]]:
        found = self.recorded.events.of(events.Weights, rank)
        return {(each.step, each.moment): {part.name: part for part in each.pieces} for each in found}

    def _read(self, step: int, moment: str, name: str, shape: tuple[int, ...], whole: bool) -> np.ndarray | None:
        def read(rank: int) -> tuple[events.TensorPart | None, np.ndarray | None]:
            part = self._parts(rank).get((step, moment), {}).get(name)
            key = f"weights {part.digest}" if part else ""
            entry = self.recorded.first(rank, key) or self.recorded.first(0, key)
            return part, entry.read() if entry else None

        part, array = read(0 if self.config.reference else position.rank())
        if part is None or array is None:
            return array
        is_flattened = array.ndim == 1 != len(shape)
        if not whole or part.start is None:
            return array.reshape(shape) if is_flattened and array.size == math.prod(shape) else array
        joined = np.zeros(math.prod(shape) if is_flattened else shape, array.dtype)
        for part, array in map(read, range(self.recorded.world)):
            if part is None or part.start is None or array is None:
                return None
            joined[sharding.window(part.start, array.shape)] = array
        return joined.reshape(shape)


def _fill_flat(part: FlatPart, shard: sharding.Shard, whole: np.ndarray) -> None:
    fill(shard.local, whole[sharding.window(shard.start or (0,), shard.local.shape)])
    if (gathered := part.gathered()) is not None:
        fill(gathered, whole)


def _is_readable(tensor: torch.Tensor) -> bool:
    if observing.is_wrapper(type(tensor)) or tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
        return False
    return not tensor.is_inference() and (not tensor.numel() or tensor.untyped_storage().nbytes() > 0)
