"""Buffers that forward is known to update: running statistics, and spectral norm's vectors.

Every shard starts from the values that the shard loop began with. Their updates are then folded in shard order, which
gives what one process would hold after running the shards one after another.
"""

from functools import lru_cache

import torch
from torch import Tensor, nn

from instep.torch_compat import training as internals
from instep.torch_compat.modules import own_buffers


class Statistics:
    def __init__(self, model: nn.Module) -> None:
        self._places: list[tuple[nn.Module, str]] = []
        self._counted: list[nn.Module] = []
        self._names = {module: f"{name}." * bool(name) for name, module in model.named_modules()}
        for module in self._names:
            self._places += [(module, name) for name in internals.power_iteration_buffers(module)]
            if isinstance(module, internals.Norm) and module.running_mean is not None:
                self._places += [(module, "running_mean"), (module, "running_var")]
                self._counted += [module] if module.num_batches_tracked is not None else []
        self._sizes = [getattr(module, name).numel() for module, name in self._places]
        self._length = sum(self._sizes)
        self.width = self._length + len(self._counted)
        self._all_writes = 0
        self.writes = 0  # by forward passes outside shards, since the ranks last compared this number
        self._vectors = lru_cache(maxsize=1)(self._spread)

    def known(self) -> set[tuple[nn.Module, str]]:
        return {*self._places, *((module, "num_batches_tracked") for module in self._counted)}

    def begin(self, device: torch.device) -> None:
        if not self.width:
            return
        self._values = [own_buffers(module)[name] for module, name in self._places]
        self._counters = [own_buffers(module)["num_batches_tracked"] for module in self._counted]
        self._start = torch.empty(self.width, dtype=torch.float64, device=device)
        self.read(self._start)
        self.writes += self._count_writes() - self._all_writes

    def starts(self) -> dict[str, Tensor]:
        """The values that the shard loop began with."""
        values = self._start[: self._length].split(self._sizes) if self.width else ()
        return {self._names[module] + name: each for (module, name), each in zip(self._places, values, strict=True)}

    def read(self, row: Tensor) -> None:
        if self._values:
            row[: self._length] = torch.cat(self._values)
        if self._counters:
            row[self._length :] = torch.stack(self._counters)

    def rewind(self) -> None:
        if self.width:
            self._write(self._start)

    def fold(self, rows: Tensor) -> None:
        """`rows` holds what `read` gave after each shard."""
        momenta = tuple(module.momentum if isinstance(module, internals.Norm) else 1.0 for module, _ in self._places)
        momentum, counter = self._vectors(momenta, rows.device)
        first, after = self._start[: self._length], rows[:, : self._length]
        counts = rows[:, self._length :] - self._start[self._length :]
        # How often each shard updated each element. What has no counter counts once if it changed.
        updates = torch.maximum(nn.functional.pad(counts, (0, 1))[:, counter], (after != first).double())
        decay = (1 - momentum) ** updates
        gains = after - decay * first
        if None in momenta:
            before, cumulative = nn.functional.pad(self._start[self._length :], (0, 1))[counter], momentum.isnan()
            total = (before + updates.long().cumsum(0)).clamp(min=1)
            decay = torch.where(cumulative, 1 - updates / total, decay)
            gains = torch.where(cumulative, ((before + updates) * after - before * first) / total, gains)
        value = first
        for shard_decay, gain in zip(decay, gains, strict=True):
            value = value * shard_decay + gain
        self._write(torch.cat([value, self._start[self._length :] + counts.sum(0)]))

    def _spread(self, momenta: tuple[float | None, ...], device: torch.device) -> tuple[Tensor, Tensor]:
        """For each element its momentum (NaN for a cumulative average) and the index of its counter."""
        indices = {module: index for index, module in enumerate(self._counted)}
        counters = torch.tensor([indices.get(module, len(indices)) for module, _ in self._places], device="cpu")
        values = torch.tensor(
            [torch.nan if each is None else each for each in momenta], dtype=torch.float64, device="cpu"
        )
        sizes = torch.tensor(self._sizes, device="cpu")
        return values.repeat_interleave(sizes).to(device), counters.repeat_interleave(sizes).to(device)

    def _write(self, row: Tensor) -> None:
        if self._values:
            internals.copy_all(self._values, row[: self._length].split(self._sizes))
        if self._counters:
            internals.copy_all(self._counters, row[self._length :].unbind())
        self._all_writes = self._count_writes()

    def _count_writes(self) -> int:
        return sum(map(internals.writes, self._counters))
