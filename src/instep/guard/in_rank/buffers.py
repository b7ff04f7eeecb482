"""Samples the buffers of a DDP model that does not broadcast them, before its forward passes.

Those that count are the ones in its `state_dict`, but for the running statistics of normalization layers.
"""

import weakref

import torch
from torch.nn.parallel import DistributedDataParallel

from instep.guard import events
from instep.guard.events import Parameter, ReplicaSet, Sample
from instep.guard.in_rank.channels import Channels
from instep.guard.in_rank.models import DdpActivity
from instep.guard.in_rank.sampling import Samples, digest_slice
from instep.instrument import steps, user_code
from instep.torch_compat import ddp

_ELEMENTS = 1 << 18  # from the start of each buffer
_BUFFERS_A_PASS = 4  # a model with more is sampled less often, but always whole


class BufferSampler:
    def __init__(
        self, samples: Samples, wrapper: DdpActivity, found: dict[str, tuple[torch.nn.Module, str]], scalars: bool
    ) -> None:
        self._samples, self._wrapper = samples, wrapper
        self._homes = [(weakref.ref(module), name) for module, name in found.values()]
        described = [
            Parameter(path, getattr(module, name).numel(), None, wrapper.place)
            for path, (module, name) in found.items()
        ]
        key = events.key(wrapper.ranks, [*found])
        self._key = samples.new_replica_set(
            ReplicaSet(key, True, True, described, None, "scalars" if scalars else "buffers")
        )
        self._passes, self._step, self._position = 0, -1, (-1, 0)

    def before_forward(self, channels: Channels) -> None:
        clock = channels.position(self._wrapper.group_name)
        self._position = clock, self._position[1] + 1 if clock == self._position[0] else 0
        if self._passes % -(-len(self._homes) // _BUFFERS_A_PASS) == 0:
            self._take(self._position, events.EVERYTHING)
        self._passes += 1

    def finish(self) -> None:
        self._take((), events.FINAL)

    def _take(self, position: tuple[int, ...], part: int) -> None:
        buffers = [ddp.local(getattr(module(), name, None)) for module, name in self._homes]
        tensors = [each for each in buffers if each is not None]
        if len(tensors) < len(buffers):
            return
        # A cache that has grown with a rank's own inputs is not compared.
        key = events.sample_key(self._key, *position, *(2 * each.numel() + each.is_cpu for each in tensors))
        chosen, since = list(range(len(tensors))), [self._step] * len(tensors)
        sample = Sample(key, self._key, steps.finished, chosen, part, user_code.user_place(), since)
        self._step = sample.step
        self._samples.add(sample, [digest_slice(each, 0, _ELEMENTS) for each in tensors], _fill)


def _fill(sample: Sample, digests: list[int]) -> None:
    sample.before = digests


def samplers_for(model: DistributedDataParallel, wrapper: DdpActivity, samples: Samples) -> list[BufferSampler]:
    """Single numbers and integers are kept apart, as they are often counts that each rank keeps for itself."""
    if len(wrapper.ranks) < 2 or ddp.uses_local_sgd(model):
        return []
    kinds: dict[bool, dict[str, tuple[torch.nn.Module, str]]] = {}
    for path, module, name in ddp.saved_buffers_not_broadcast(model):
        buffer = getattr(module, name)
        kinds.setdefault(buffer.numel() == 1 or not buffer.is_floating_point(), {})[path] = module, name
    return [BufferSampler(samples, wrapper, found, scalars) for scalars, found in kinds.items()]
