"""What a run asks of the model: at the start, and while shards run."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from instep.exact.control_channel import ControlChannel
from instep.exact.errors import ExactError, SharedError, some
from instep.library.fingerprint import fingerprint
from instep.torch_compat import training as internals
from instep.torch_compat.modules import own_buffers, own_parameters

_COMPARE_EVERY = 1024  # shard loops at most between two comparisons of values, which read the whole model
_BROADCAST_BYTES = 16 << 20  # in one message, which bounds the extra memory

Trainable = nn.Module | Iterable[nn.Module | nn.Parameter] | Mapping[str, nn.Module | nn.Parameter]


def as_module(trainable: Trainable) -> nn.Module:
    if isinstance(trainable, nn.Module):
        return trainable
    parts: Any = [trainable] if isinstance(trainable, Tensor) else trainable
    whole = nn.Module()
    for name, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
        if not isinstance(part, nn.Module | nn.Parameter):
            raise TypeError(f"Exact takes modules and nn.Parameters, not a {type(part).__name__}")
        setattr(whole, str(name), part)
    return whole


def device_of(model: nn.Module) -> torch.device:
    """The one device of a model that can be trained exactly."""
    devices: set[torch.device] = set()
    for name, module in model.named_modules():
        if reason := _why_unsupported(module):
            raise ExactError(f"{f'`{name}`' if name else 'the model'} ({type(module).__name__}) {reason}")
        devices.update(each.device for each in own_parameters(module).values() if each is not None)
    if not devices:
        raise ExactError("the model has no parameters")
    if len(devices) > 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        found = " and ".join(sorted(map(str, devices)))
        raise ExactError(f"the model is on {found}, but must be on the CPU or on one CUDA device: pass device=...")
    return devices.pop()


def _why_unsupported(module: nn.Module) -> str | None:
    parameters = own_parameters(module).values()
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "sums gradients in an order of its own. Exact takes its place: pass the module inside"
    if isinstance(module, nn.SyncBatchNorm):
        return "mixes the shards that happen to run at one time, which depends on the ranks: use BatchNorm or GroupNorm"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
        return "has sparse gradients, which have no fixed order of summing: use sparse=False"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        return "changes its weight in forward, on one rank only: drop max_norm, and renormalise after optimizer.step()"
    if any(nn.parameter.is_lazy(each) for each in parameters):
        return "has no shape yet: run one forward pass before Exact"
    if any(hasattr(each, "full_tensor") for each in parameters):
        return "is sharded, and Exact needs the whole model on each rank: leave out FSDP and tensor parallelism"
    return None


def layout(tensors: list[tuple[str, Tensor]]) -> list[str]:
    """What must be equal on all ranks before any bytes can be exchanged."""
    return [
        f"`{name}` {tuple(each.shape)} {each.dtype} strides {each.stride()}{' trainable' * each.requires_grad}"
        for name, each in tensors
    ]


def broadcast(named: list[tuple[str, Tensor]], device: torch.device, channel: ControlChannel) -> None:
    """Give every rank the values of rank 0, as DDP does."""
    tensors = sorted((each.detach() for _, each in named), key=lambda each: str(each.dtype))
    ends = accumulate(each.nbytes for each in tensors)
    places = [(each.dtype, end // _BROADCAST_BYTES) for each, end in zip(tensors, ends, strict=True)]
    for _, pairs in groupby(zip(places, tensors, strict=True), itemgetter(0)) if channel.size > 1 else ():
        members = [each for _, each in pairs]
        flat = torch.cat([each.to(device).reshape(-1) for each in members])
        dist.broadcast(flat.view(torch.uint8), 0, group=channel.device_group)
        if channel.rank:
            for each, values in zip(members, flat.split([each.numel() for each in members]), strict=True):
                each.copy_(values.view(each.shape))


def stored_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    named = [*model.named_parameters(), *model.named_buffers()]
    return [
        (name, each) for name, each in named if each.layout == torch.strided and each.numel() and 0 not in each.stride()
    ]


class ModelMonitor:
    """Notices shards that change the model, and replicas that differ.

    Every shard loop compares write counters. Writes through `.data` leave those alone, so values are compared too: ever
    more rarely, since that reads the whole model, and whenever the ranks wrote unequally often between shard loops.
    """

    def __init__(self, model: nn.Module, known: set[tuple[nn.Module, str]], ignored: Iterable[str]) -> None:
        self._modules = [(f"{name}." * bool(name), each, own_buffers(each)) for name, each in model.named_modules()]
        self._parameters = list(model.named_parameters())
        self._known, self._ignored = known, list(ignored)
        self._shard_loops = 0
        self.compares_values = False
        self._all_writes = 0
        self.writes = 0  # outside shards, since the ranks last compared this number

    def restart(self) -> None:
        self._shard_loops = 0

    def is_due(self) -> bool:
        """Count a shard loop, and say whether it should compare values."""
        self._shard_loops += 1
        return self._shard_loops.bit_count() == 1 or self._shard_loops % _COMPARE_EVERY == 0

    def begin(self, compare_values: bool) -> None:
        self.compares_values = compare_values
        self._held = self._tensors()  # kept, so that no new tensor takes an old one's id
        self._before = self._marks(self._held)
        total = sum(map(itemgetter(1), self._before.values())) - sum(self._before[name][1] for name in self._caches())
        self._all_writes, self.writes = total, self.writes + total - self._all_writes

    def end(self) -> None:
        after = self._marks(self._tensors())
        if after == self._before:
            return
        changed = [name for name in self._before | after if self._before.get(name) != after.get(name)]
        if changed := [name for name in changed if not self.is_ignored(name)]:
            raise ExactError(
                f"{some(changed)} changed while a shard ran. Each rank would see only its own shards' changes: update "
                "between steps, from values that all ranks have. For a cache that changes no result, pass its name in "
                "Exact(ignore_buffers=[...])"
            )

    def compare_replicas(self, channel: ControlChannel, statistics: dict[str, Tensor]) -> None:
        """All ranks call this together, after `synchronize`."""
        own = {name: self._before[name][-1] if self.compares_values else fingerprint(each) for name, each in self._held}
        own |= {name: fingerprint(each) for name, each in statistics.items()}
        for name in self._caches():
            own.pop(name, None)
        if len(set(channel.collect(fingerprint(repr(sorted(own.items())))))) == 1:
            return
        everyone = channel.collect(own)
        rank = next(rank for rank, marks in enumerate(everyone) if marks != everyone[0])
        differing = [name for name in everyone[0] | everyone[rank] if everyone[0].get(name) != everyone[rank].get(name)]
        raise SharedError(
            f"rank {rank} differs from rank 0 in {some(differing)}. Something between steps differs by rank: load "
            "checkpoints, step optimizers and change learning rates on all ranks, by step.loss, not a shard's loss, "
            "and call model.eval() before one rank runs the model alone"
        )

    def _caches(self) -> list[str]:
        return [name for pattern in self._ignored for name in self._before if fnmatchcase(name, pattern)]

    def is_ignored(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self._ignored)

    def _tensors(self) -> list[tuple[str, Tensor]]:
        return self._parameters + [
            (prefix + name, buffer)
            for prefix, module, buffers in self._modules
            if buffers
            for name, buffer in buffers.items()
            if (module, name) not in self._known
        ]

    def _marks(self, tensors: list[tuple[str, Tensor]]) -> dict[str, tuple[Any, ...]]:
        if self.compares_values:
            return {name: (id(each), internals.writes(each), fingerprint(each)) for name, each in tensors}
        return {name: (id(each), internals.writes(each)) for name, each in tensors}
