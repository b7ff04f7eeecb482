"""`run.map`: a function of every sample, once, in order."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice, takewhile
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import IterableDataset

from instep.exact import data_check, loading, tree
from instep.exact.engine import Engine
from instep.exact.loader import require_batch_size, shard_count
from instep.library import generators


def map_samples(engine: Engine, function: Callable[[Any], Any], dataset: Any, batch_size: int, options: Any) -> Any:
    engine.require_idle("run.map was called")
    if isinstance(dataset, IterableDataset):
        raise ValueError("run.map needs a dataset with an index and a length: pass list(dataset)")
    if choices := [name for name in ("shuffle", "sampler", "batch_sampler", "drop_last") if options.pop(name, None)]:
        raise ValueError(f"run.map takes every sample once and in order: leave out {choices[0]}, or pass a Subset")
    step, calls = engine.maps
    engine.maps = key = (engine.step, calls + 1 if step == engine.step else 1)
    requests = _MapRequests(engine, len(dataset), require_batch_size(batch_size), key)
    data, channel, outputs = loading.data_loader(dataset, requests, engine.device, options), engine.channel, []
    digest = ""
    if cast(loading.Shards, data.dataset).is_plain:  # then a DataLoader takes longer over a request than over its data
        requests.together = -(-engine.shards // channel.size)
    with channel.reporting_errors(), engine.running(generators.used_by(function)), torch.no_grad():
        engine.monitor.begin(compare_values=False)
        for labels, batches, loaded_digest in data:
            digest = digest or loaded_digest
            for (shard, size), batch in zip(labels, batches, strict=True):
                engine.reseed("map", *key, shard)
                try:
                    outputs.append((shard, _on_host(function(batch), size)))
                finally:
                    engine.statistics.rewind()
        engine.monitor.end()
        if engine.device.type == "cuda":
            torch.cuda.synchronize(engine.device)
    channel.synchronize(f"run.map over {len(dataset)} samples in batches of {batch_size}, after {engine.step} steps")
    everyone = channel.collect((digest, outputs))
    data_check.require_equal([each for each, _ in everyone], "run.map")
    shards = dict(pair for _, own in everyone for pair in own)
    engine.streams.reseed("mapped", *key)
    engine.streams.after_reseeding()
    return _join([shards[shard] for shard in sorted(shards)]) if shards else []


class _MapRequests:
    """Nothing is summed, so shards are assigned in turn across batches, and no rank is left without work."""

    def __init__(self, engine: Engine, length: int, batch_size: int, key: tuple[int, int]) -> None:
        self._engine, self._length, self._size, self._key = engine, length, batch_size, key
        self.together = 1  # shards in a request

    def __iter__(self) -> Iterator[loading.LoadRequest]:
        channel = self._engine.channel
        check = self._data_check() if channel.size > 1 and self._engine.compare_data else None
        own = islice(enumerate(self._shards()), channel.rank, None, channel.size)
        while shards := list(islice(own, self.together)):
            labels = [(shard, len(indices)) for shard, indices in shards]
            yield loading.LoadRequest(labels, [self._piece(*each) for each in shards], check)
            check = None

    def _data_check(self) -> loading.DataCheck:
        first = takewhile(lambda indices: indices.start < data_check.SAMPLES, self._shards())
        return loading.DataCheck([self._piece(shard, indices) for shard, indices in enumerate(first)], whole=True)

    def _piece(self, shard: int, indices: range) -> loading.Piece:
        return (self._engine.seed, "map load", *self._key, shard), list(indices)

    def _shards(self) -> Iterator[range]:
        for start in range(0, self._length, self._size):
            batch = range(start, min(start + self._size, self._length))
            count = shard_count(len(batch), self._size, self._engine.shards)
            yield from (batch[part] for part in tree.split(len(batch), count))


def _on_host(output: Any, samples: int) -> Any:
    if isinstance(output, Mapping):
        return {name: _on_host(value, samples) for name, value in output.items()}
    if isinstance(output, tuple):
        return _like(output, [_on_host(value, samples) for value in output])
    arrayed = isinstance(output, torch.Tensor | np.ndarray)
    if not ((arrayed and output.ndim) or isinstance(output, list)) or _length(output) != samples:
        found = f"shape {tuple(output.shape)}" if arrayed else f"a {type(output).__name__}"
        raise ValueError(
            f"run.map's function got {samples} samples and returned {found}. It must return a tensor, array or list "
            'with one entry for each, or a tuple or dict of those; for a loss, pass reduction="none"'
        )
    return _copied(output)


def _length(output: Any) -> int:
    return len(output) if isinstance(output, list) else output.shape[0]  # a tensor's `len` takes several times as long


def _copied(value: Any) -> Any:
    """A tensor of its own, since a view would be sent with its whole storage."""
    if isinstance(value, list):
        return [_copied(each) for each in value]
    return value.detach().to("cpu", non_blocking=True, copy=True) if isinstance(value, torch.Tensor) else value


def _join(outputs: list[Any]) -> Any:
    first = outputs[0]
    if isinstance(first, dict):
        return {name: _join([output[name] for output in outputs]) for name in first}
    if isinstance(first, tuple):
        return _like(first, [_join(list(column)) for column in zip(*outputs, strict=True)])
    if not isinstance(first, list) and all(output.shape[1:] == first.shape[1:] for output in outputs):
        return torch.cat(outputs) if isinstance(first, torch.Tensor) else np.concatenate(outputs)
    return [entry for output in outputs for entry in output]


def _like(model: tuple[Any, ...], values: list[Any]) -> tuple[Any, ...]:
    return type(model)(*values) if hasattr(model, "_fields") else tuple(values)
