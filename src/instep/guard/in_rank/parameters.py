"""Samples the replicated parameters of one optimizer around its steps, and all of them at its end.

Ranks are compared on their weights before a step, when every scheme that synchronises them has had its turn. The
gradients and the weights after the step only serve to tell at which stage they diverged.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from instep.guard import events
from instep.guard.events import OptimizerLayout, ReplicaSet, Sample
from instep.guard.in_rank.channels import Channels
from instep.guard.in_rank.layouts import LayoutRecorder
from instep.guard.in_rank.models import DdpActivity, ModelTracker, running_module
from instep.guard.in_rank.sampling import Digests, Samples, Slice, digest_slice, digest_unless_zero, digest_whole
from instep.instrument import steps, user_code
from instep.instrument.graph_capture import Captures
from instep.instrument.models import ModelRegistry
from instep.instrument.topology import Ranks
from instep.instrument.topology_probe import layout_of
from instep.library import generator_state
from instep.torch_compat import ddp, flat_parameters, zero
from instep.torch_compat.sharding import is_dtensor

# Most faults show at once, and short jobs should be seen whole. So the first steps take more than the later ones.
_THOROUGH_STEPS, _THOROUGH_ELEMENTS = 3, 1 << 16  # from each tensor
_EARLY_STEPS, _EARLY_TENSORS = 64, 16
_CPU_ELEMENTS, _DEVICE_ELEMENTS = 1 << 12, 1 << 20  # in a slice: about what costs as much as the call itself
_HYPERPARAMETERS = "lr", "weight_decay", "momentum", "eps"
_MOST_GROUPS = 64
_UNDECLARED, _DTENSOR, _FLAT = 0, -1, -2  # in the place of the id of a DDP


def groups_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Where DeepSpeed's optimizer holds master weights, the model's parameters are the replicas."""
    if steps.engine is not None and (groups := zero.replicated_parameters(steps.engine)):
        return [{"params": each} for each in groups]
    return optimizer.param_groups


class ParameterSampler:
    """For parameters that should be equal on the same ranks."""

    def __init__(
        self,
        samples: Samples,
        key: int,
        places: list[tuple[int, int]],
        first: torch.Tensor,
        largest: int,
        wrapper: DdpActivity | None,
        is_declared: bool,
        is_flat: bool,
    ) -> None:
        self.is_declared = is_declared  # by a wrapper or by a DTensor's placements
        self._is_flat = is_flat  # FSDP1 and DeepSpeed may gather, free or offload these outside a step
        self._digest = digest_slice if is_declared else digest_unless_zero
        self._samples, self.key, self._wrapper, self._largest = samples, key, wrapper, largest
        self._places = places  # in the optimizer's groups, since holding the parameters could keep them alive
        self.device, self._is_cpu = first.device, first.is_cpu
        self._taken = self._cursor = self._forwards = 0
        self._position = -1, 0
        self._sampled_at: dict[tuple[int, int], int] = {}  # by parameter and first element, the step
        self._was_captured = self._draws = False
        self._generator_state: object = None
        self._last: Sample | None = None
        self._bounds: list[tuple[int, int, int]] = []  # of its slices: parameter, start and stop
        self._version = 0  # of their tensors, after that step
        self._running: tuple[Sample, list[Slice], Digests] | None = None

    def before_step(self, optimizer: Optimizer, channels: Channels, captures: Captures) -> None:
        self._running = None
        if self._wrapper and self._wrapper.joining:
            return
        if not self._is_cpu and captures.any():
            self._was_captured = True
            return
        # Steps are matched by the collectives before them, since a rank may take one more or one fewer.
        clock = channels.position(self._wrapper.group_name) if self._wrapper else 0
        self._position = clock, self._position[1] + 1 if clock == self._position[0] else 0
        chosen, round_, length = self._choose()
        groups, step = groups_of(optimizer), steps.finished
        slices, digests, since, self._bounds = [], [], [], []
        for index in chosen:
            group, position = self._places[index]
            tensor = groups[group]["params"][position]
            local = ddp.local(tensor) if round_ else None
            start = 0 if local is None else round_ % (-(-local.numel() // length) or 1) * length
            slices.append((tensor, start, start + length))
            digests.append(self._digest(tensor, start, start + length))
            self._bounds.append((index, start, start + length))
            since.append(self._sampled_at.get((index, start), -1))
            self._sampled_at[index, start] = step
        complete = len(chosen) == len(self._places) and length >= self._largest
        part = events.EVERYTHING if complete else events.part_of(len(chosen), length, chosen[0], round_)
        key = events.sample_key(self.key, *self._position, part)
        sample = Sample(key, self.key, step, chosen, part, user_code.user_place(steps.caller), since)
        self._running = sample, slices, digests
        self.note_generators()

    def _choose(self) -> tuple[list[int], int, int]:
        """The parameters to sample, which slice of each, and its length."""
        total, self._taken = len(self._places), self._taken + 1
        if self._taken <= _THOROUGH_STEPS:
            return list(range(total)), 0, _THOROUGH_ELEMENTS
        # Half of the steps keep the slices of the one before. That shows replicas which diverge on purpose meet again,
        # and lets a rank that is a step behind be compared.
        self._cursor += hash((self._taken, total)) >> 20 & 1
        count = min(_EARLY_TENSORS if self._taken <= _EARLY_STEPS else 1, total)
        round_, first = divmod(self._cursor * count, total)
        chosen = [first] if count == 1 else sorted((first + each) % total for each in range(count))
        length = _CPU_ELEMENTS if self._is_cpu else _DEVICE_ELEMENTS
        return chosen, round_ if self._largest > length else 0, length

    def note_generators(self) -> None:
        """Called again as a backward pass begins inside the step, since a closure's forward pass may well draw."""
        if self._running and self._taken <= _THOROUGH_STEPS:
            self._generator_state = _generator_state(self.device)

    def after_step(self, optimizer: Optimizer) -> None:
        if not self._running:
            return
        (sample, slices, digests), self._running = self._running, None
        if self._taken <= _THOROUGH_STEPS:
            self._draws |= self._generator_state != _generator_state(self.device)
        tensors, after = [], []
        for tensor, start, stop in slices:
            tensors.append(tensor)
            digests.append(self._digest(tensor.grad, start, stop))
            after.append(self._digest(tensor, start, stop))
        sample.hyperparameters = list(map(_settings, optimizer.param_groups[:_MOST_GROUPS]))
        sample.draws = self._draws
        if wrapper := self._wrapper:
            if self._forwards == wrapper.forwards:
                sample.sync = "bypassed"
                wrapper.look_for_bypass()
            elif not wrapper.syncs:
                sample.sync = "no_sync"
            sample.sync_place, self._forwards = wrapper.sync_place, wrapper.forwards
        self._last, self._version = sample, ddp.version_of(tensors)
        self._samples.add(sample, digests + after, _fill_stages)

    def finish(self, optimizer: Optimizer) -> None:
        """Digest the weights that the job ends on, and tell whether they are still those of the last step."""
        last, self._last = None if self._is_flat else self._last, None
        groups = optimizer.param_groups
        if not last or any(group >= len(groups) or at >= len(groups[group]["params"]) for group, at in self._places):
            return
        tensors = [groups[group]["params"][position] for group, position in self._places]
        if any((local := ddp.local(each)) is None or local.is_cpu != self._is_cpu for each in tensors):
            return  # digests on the host and on a device cannot be compared
        slices = [(tensors[index], start, stop) for index, start, stop in self._bounds]
        chosen = list(range(len(tensors)))
        since = [last.step if last.part == events.EVERYTHING else -1] * len(chosen)
        final = Sample(events.sample_key(self.key), self.key, last.step + 1, chosen, events.FINAL, last.place, since)
        final.sync, final.sync_place = last.sync, last.sync_place
        final.written = self._version != ddp.version_of([tensor for tensor, _, _ in slices])
        digests = [*digest_whole(tensors), *(self._digest(*each) for each in slices)]
        self._samples.add(final, digests, partial(_fill_final, None if self._was_captured else last))


def _fill_stages(sample: Sample, digests: list[int]) -> None:
    count = len(sample.chosen)
    sample.before, sample.gradients, sample.after = digests[:count], digests[count:-count], digests[-count:]


def _fill_final(last: Sample | None, sample: Sample, digests: list[int]) -> None:
    """A write through `.data` leaves a tensor's version as it was, but shows in a slice that training moves."""
    count = len(sample.chosen)
    sample.before = sample.after = digests[:count]
    sample.gradients = [0] * count
    sample.written |= last is not None and (digests[count:] != last.after or last.before == last.after)


def _settings(group: dict[str, object]) -> dict[str, float]:
    return {name: float(value) for name in _HYPERPARAMETERS if isinstance(value := group.get(name), float)}


def _generator_state(device: torch.device) -> object:
    """Neither makes the host wait."""
    offset = torch.cuda.default_generators[device.index].get_offset() if device.type == "cuda" else 0
    return generator_state.digest(torch.default_generator), offset


def samplers_for(
    optimizer: Optimizer, samples: Samples, models: ModelTracker, layouts: LayoutRecorder, world: int
) -> tuple[list[ParameterSampler], OptimizerLayout]:
    groups = groups_of(optimizer)
    places = [(g, i) for g, group in enumerate(groups) for i in range(len(group["params"]))]
    tensors = [groups[g]["params"][i] for g, i in places]
    has_masters = groups is not optimizer.param_groups
    roots = models.models_of(optimizer) if steps.engine is not None or any(map(ddp.is_flat_shard, tensors)) else []
    flat = _zero_replicas(tensors) if has_masters else _fsdp_replicas(roots)
    shard_groups = sorted({ranks for root in roots for ranks in flat_parameters.shard_groups(root)})
    registry, (made, early) = models.registry, models.origin_of(optimizer)
    declared = [layouts.declared_ranks(tensor) for tensor in tensors]
    # Where a DDP spans all ranks the model is not split, whatever its layers exchange.
    is_split = any(is_dtensor(tensor) and len(ranks) < world for tensor, ranks in zip(tensors, declared, strict=True))
    is_split |= layouts.is_model_parallel and all(len(each.ranks) < world for each in registry.wrappers.values())
    described = models.describe(tensors, by_path=is_split)
    beside_wrapper = any(registry.wrapper_of(tensor) for tensor in tensors)
    replica_sets: dict[tuple[tuple[int, ...], int, torch.device], list[int]] = {}
    is_complete, left_out = True, 0
    masters = models.master_copies(tensors) if early else set()
    for index, tensor in enumerate(tensors):
        # Any other bare tensor may be a rank's own: a perturbation of its batch, or its shard of the master weights.
        suspect = early and bool(described[index].name or beside_wrapper or tensor.numel() == 1 or index in masters)
        members, wrapper = _replicas(tensor, registry, range(world) if suspect else ())
        is_open = is_split and bool(members) and len(declared[index]) < world
        if id(tensor) in flat:
            members, wrapper, is_open = flat[id(tensor)], _FLAT, False
        if is_open:
            replica_sets.setdefault(((), _UNDECLARED, tensor.device), []).append(index)
        if len(members) > 1 and ddp.local(tensor) is not None and not (is_open and wrapper == _UNDECLARED):
            replica_sets.setdefault((members, wrapper, tensor.device), []).append(index)
            is_complete = False
        is_unread = wrapper == _UNDECLARED and not (members and ddp.local(tensor) is not None)
        left_out += is_unread and early and tensor.grad is not None
        is_flat_shard = bool(shard_groups) and (steps.engine is not None or ddp.is_flat_shard(tensor))
        is_complete &= is_flat_shard or (bool(members) and not is_unread) or not tensor.requires_grad
    samplers, possible_copies = [], {}
    for (members, wrapper, _), indices in replica_sets.items():
        # Ranks whose shards are uneven still hold copies of the other parameters.
        shapes = [(described[index].name, tuple(tensors[index].shape) if members else ()) for index in indices]
        replica_set = ReplicaSet(
            events.key(members, shapes, made and made.line),
            wrapper != _UNDECLARED,
            bool(registry.wrappers),
            [described[index] for index in indices],
            made,
            "parameters" if members else "possible copies",
            steps_in_forward=any(running_module(frame) is not None for frame in user_code.user_frames()),
        )
        largest = max(tensors[index].numel() for index in indices)
        own = [places[index] for index in indices]
        activity = models.activity_of(registry.wrappers[wrapper]) if wrapper in registry.wrappers else None
        key = samples.new_replica_set(replica_set)
        first, is_flat = tensors[indices[0]], has_masters or wrapper == _FLAT
        samplers.append(ParameterSampler(samples, key, own, first, largest, activity, replica_set.owned, is_flat))
        if not members:
            possible_copies[events.set_of(key)] = [tensors[index] for index in indices]
    layout = layouts.layout(possible_copies, declared)
    layout.declared += shard_groups
    layout.is_complete, layout.left_out = is_complete, left_out
    return samplers, layout


def _zero_replicas(tensors: list[torch.Tensor]) -> dict[int, Ranks]:
    """By id. Each rank holds all weights: ZeRO-1 and ZeRO-2 gather the updated shards, and stage 0 has none."""
    return dict.fromkeys(map(id, tensors), tuple(sorted(zero.data_parallel_ranks(steps.engine))))


def _fsdp_replicas(roots: Sequence[torch.nn.Module]) -> dict[int, Ranks]:
    return {key: ranks for root in roots for key, ranks in flat_parameters.fsdp_replicas(root).items()}


def _replicas(tensor: torch.Tensor, registry: ModelRegistry, suspected: Sequence[int]) -> tuple[tuple[int, ...], int]:
    """The ranks on which a parameter should be equal, and the id of the DDP that sees to it."""
    layout = layout_of(tensor, registry)
    if layout.source == "undeclared":
        trained = tensor.requires_grad or tensor.grad is not None  # a GAN may freeze its network before the step
        return tuple(suspected) if trained else (), _UNDECLARED
    wrapper = registry.wrapper_of(tensor) if layout.source == "ddp" else None
    return layout.replicas, id(wrapper.model()) if wrapper else _DTENSOR
