"""Samples the buffers of a model's `state_dict` before its forward passes, where DDP does not broadcast them."""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from instep.guard import events
from instep.guard.events import Parameter, ReplicaSet, Sample
from instep.guard.in_rank.models import DdpActivity
from instep.guard.in_rank.sampling import Digests, Samples, digest_slice
from instep.instrument import models, steps, user_code
from instep.instrument.topology import Ranks
from instep.report.places import Place
from instep.torch_compat import ddp, modules, sharding

_ELEMENTS = 1 << 18  # from the start of each buffer
_BUFFERS_A_PASS = 4  # a model with more is sampled less often, but always whole

Kind = Literal["buffers", "scalars", "statistics"]
InitialDigests = dict[tuple[int, str], int | torch.Tensor]  # by the id of a module and a buffer's name


class Buffer(NamedTuple):
    path: str
    module: torch.nn.Module
    name: str
    ranks: Ranks = ()  # on which FSDP or a DTensor's placements make it a copy

    @property
    def tensor(self) -> torch.Tensor:
        return getattr(self.module, self.name)

    @property
    def kind(self) -> Kind:
        """Single numbers and integers are kept apart, as they are often counts that each rank keeps for itself."""
        if modules.has_running_statistics(self.module):
            return "statistics"
        return "scalars" if self.tensor.numel() == 1 or not self.tensor.is_floating_point() else "buffers"


class BufferSampler:
    def __init__(
        self, samples: Samples, key: int, buffers: list[Buffer], described: list[Parameter], initial: Digests
    ) -> None:
        self._samples, self._initial = samples, initial
        self._homes = [(weakref.ref(each.module), each.name) for each in buffers]
        self.key = samples.new_replica_set(ReplicaSet(key, True, True, described, None, buffers[0].kind))
        self._passes, self._step, self._position = 0, -1, (-1, 0)

    def before_forward(self, clock: int, is_early: bool = False) -> None:
        """Ranks are compared at the same `clock`. `is_early`: the script may yet synchronize the buffers."""
        self._position = clock, self._position[1] + 1 if clock == self._position[0] else 0
        if self._passes % -(-len(self._homes) // _BUFFERS_A_PASS) == 0:
            self._take(self._position, events.EVERYTHING, is_early)
        self._passes += 1

    def finish(self) -> None:
        self._take((), events.FINAL)

    def _take(self, position: tuple[int, ...], part: int, is_early: bool = False) -> None:
        buffers = [ddp.local(getattr(module(), name, None)) for module, name in self._homes]
        tensors = [each for each in buffers if each is not None]
        if len(tensors) < len(buffers):
            return
        # A cache that has grown with a rank's own inputs is not compared.
        key = events.sample_key(self.key, *position, *(2 * each.numel() + each.is_cpu for each in tensors))
        chosen, since = list(range(len(tensors))), [self._step] * len(tensors)
        sample = Sample(key, self.key, steps.finished, chosen, part, user_code.user_place(), since, is_early=is_early)
        self._step, initial, self._initial = sample.step, self._initial, []
        self._samples.add(sample, [*(digest_slice(each, 0, _ELEMENTS) for each in tensors), *initial], _fill)


def _fill(sample: Sample, digests: list[int]) -> None:
    sample.before, sample.initial = digests[: len(sample.chosen)], digests[len(sample.chosen) :]


def samplers_for(model: DistributedDataParallel, wrapper: DdpActivity, samples: Samples) -> list[BufferSampler]:
    """Running statistics are left out: to turn the broadcast off is to choose each rank's own."""
    if len(wrapper.ranks) < 2 or ddp.uses_local_sgd(model) or model.broadcast_buffers:
        return []
    found = (each for each in saved_buffers(model.module, every_rank=wrapper.ranks) if each.kind != "statistics")
    ignored = {id(each) for name, each in model.module.named_buffers() if name in model.parameters_to_ignore}
    kept = [each for each in found if id(each.tensor) not in ignored]
    describe = partial(_describe, made=None, wrapped=wrapper.place)
    return [
        BufferSampler(samples, events.key(wrapper.ranks, [b.path for b in each]), each, [*map(describe, each)], [])
        for each in in_sets(kept)
    ]


def saved_buffers(module: torch.nn.Module, path: str = "", every_rank: Ranks = ()) -> Iterator[Buffer]:
    """Those in the `state_dict` of a module, but for any inside a DDP."""
    if isinstance(module, DistributedDataParallel):
        return
    ranks = tuple(sorted({*sharding.fsdp_ranks(module)})) or every_rank
    for name, tensor in modules.saved_buffers(module := models.unwrapped(module)):
        if ddp.local(tensor) is not None:
            yield Buffer(path + name, module, name, sharding.replica_ranks(tensor) or ranks)
    for name, child in module.named_children():
        yield from saved_buffers(child, f"{path}{name}.", ranks)


def in_sets(buffers: list[Buffer]) -> list[list[Buffer]]:
    """Those of one kind, on the same ranks, are compared together."""
    sets: dict[tuple[Kind, Ranks], list[Buffer]] = {}
    for each in {(id(each.module), each.name): each for each in buffers}.values():
        sets.setdefault((each.kind, each.ranks), []).append(each)
    return list(sets.values())


def initial_digests(buffers: list[Buffer]) -> InitialDigests:
    return {(id(each.module), each.name): digest_slice(each.tensor, 0, _ELEMENTS) for each in buffers}


def unwrapped_sampler(
    samples: Samples, key: int, buffers: list[Buffer], made: list[Place | None], initial: InitialDigests
) -> BufferSampler:
    """For buffers of a model that no DDP holds. Their first sample comes after a step, so it has the `initial` too."""
    began = [initial[id(each.module), each.name] for each in buffers if (id(each.module), each.name) in initial]
    described = [_describe(each, place, None) for each, place in zip(buffers, made, strict=True)]
    return BufferSampler(samples, key, buffers, described, began if len(began) == len(buffers) else [])


def _describe(buffer: Buffer, made: Place | None, wrapped: Place | None) -> Parameter:
    return Parameter(buffer.path, buffer.tensor.numel(), made, wrapped)
