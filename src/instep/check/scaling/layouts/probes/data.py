"""Tells what each process takes as its batches, and gives the reference the ranks' batches and early random values."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from instep.check.events import BatchKey
from instep.check.probes import contents, draws, position
from instep.check.scaling.layouts import events
from instep.check.scaling.layouts.probes.iterations import Iterations, LayoutProbe
from instep.check.scaling.probes import sites
from instep.check.scaling.probes.batches import LoaderReplay, RecordedBatch
from instep.check.scaling.probes.rows import RowReplay
from instep.check.shorten import loaders
from instep.instrument import operations, sketches, user_code
from instep.instrument.journal import shielded
from instep.instrument.tensors import array_of, fill
from instep.torch_compat import modes

_MOST_EARLY_BYTES = 64 << 20  # of the values that a process draws before it trains
_MOST_CALLS = 256  # from one line in one iteration


class DataProbe(LayoutProbe):
    """Install it before `DrawReplay`, so that it sees the draws as the script gets them."""

    def __init__(self, iterations: Iterations) -> None:
        super().__init__(iterations)
        self._counts: Counter[tuple[str, int]] = Counter()

    def install(self) -> None:
        self.keep(loaders.listen(samples=self._loaded), draws.intercept(self._draw))

    @shielded
    def note(self, name: str, value: Any) -> None:
        iteration, site = self.iterations.upcoming, site_of(name)
        self._counts[site, iteration] += 1
        if site and iteration < self.layout.iterations and self._counts[site, iteration] <= _MOST_CALLS:
            self.journal.write(events.Data(site, position.place(), None, iteration, *_digests(value)))

    @shielded
    def _loaded(self, key: BatchKey, samples: Any) -> None:
        listed = samples if isinstance(samples, list) else []
        with modes.without_overrides():
            shapes = {repr([tuple(getattr(leaf, "shape", ())) for leaf in contents.leaves(each)]) for each in listed}
        common = contents.digest_of(shapes.pop()) if len(shapes) == 1 else 0
        self.journal.write(events.Data(f"loader {key.loader}", None, key, -1, *_digests(samples), common))

    def _draw(self, call: draws.DrawCall, proceed: Callable[[], Any]) -> Any:
        result = proceed()
        is_busy = position.thread.depth or position.process.in_backward or position.is_loading()
        if self.config.batch_source == "rows" and self.iterations.models.has_optimizer and not is_busy:
            self.note(call.name, result)
        return result


class NotedRows(RowReplay):
    data: DataProbe

    def _batch(self, name: str, result: Any, replays: bool = True) -> Any:
        result = super()._batch(name, result, replays)
        self.data.note(name, result)
        return result


class JoinedBatches(LoaderReplay):
    """Also joins batches that follow each other, for a reference that takes in one what the ranks accumulate."""

    @property
    def _consecutive(self) -> int:
        return self.config.layout.consecutive if self.config.layout and self.config.reference else 1

    def sources(self, key: BatchKey) -> list[RecordedBatch]:
        first, of_one = key.batch * self._consecutive, super().sources
        keys = (BatchKey(key.loader, key.epoch, index) for index in range(first, first + self._consecutive))
        return [source for each in keys for source in of_one(each)]

    def _feed(self, loader: int, epoch: int) -> Iterator[Any] | None:
        return super()._feed(loader, epoch) if self._consecutive else None

    def _replayed_length(self, *args: Any) -> int:
        return math.ceil(super()._replayed_length(*args) / (self._consecutive or 1))


class EarlyDraws(LayoutProbe):
    """Shards take other amounts from a generator, so data or a buffer that is drawn after them would differ.

    Install it after `DrawReplay`. With `redraws`, what neither of the two replays gets other values.
    """

    def __init__(self, iterations: Iterations, batches: LoaderReplay) -> None:
        super().__init__(iterations)
        self._batches = batches
        self._counts: Counter[str] = Counter()
        self._bytes = 0

    def install(self) -> None:
        self.keep(draws.intercept(self._draw))

    def _draw(self, call: draws.DrawCall, proceed: Callable[[], Any]) -> Any:
        result = proceed()
        if position.is_loading() and not position.thread.collating:
            return result
        is_loaded = self._batches.has_begun or self.config.batch_source != "loader"
        is_early, is_array = not (is_loaded and self.iterations.models.has_optimizer), _is_array(result)
        if is_early and is_array and self.layout.role == "compare" and self._exchange(call.name, result):
            return result
        if not self.layout.redraws or site_of(call.name) == self.layout.batch_site:
            return result
        if is_array and math.prod(result.shape) > 1:  # a second draw would move the generator on
            _fill(result, np.roll(_array(result), 1))
            return result
        return result if is_early and call.library != "torch" else proceed()

    @shielded
    def _exchange(self, name: str, result: Any) -> bool:
        if sites.caller().f_globals.get("__name__") == "torch.nn.init" or not (site := site_of(name)):
            return False
        self._counts[site] += 1
        key = f"early {site} {self._counts[site]}"
        if self.config.role == "record":
            if self._bytes + result.nbytes <= _MOST_EARLY_BYTES:
                self._bytes += result.nbytes
                self.context.writer.store(key, _array(result), counted=False)
            return False
        entry = self.recorded.first(0, key) if self.config.reference else None
        if entry is None or (value := entry.read()).shape != tuple(result.shape):
            return False
        _fill(result, value)
        return True


def site_of(name: str) -> str:
    frame = next(user_code.user_frames(inherited=False), None)
    return sites.name(name, [frame]) if frame else ""


def _is_array(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return operations.is_readable(value)
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _array(value: Any) -> np.ndarray:
    return array_of(value) if isinstance(value, torch.Tensor) else np.asarray(value)


def _fill(value: Any, array: np.ndarray) -> None:
    if isinstance(value, torch.Tensor):
        fill(value, array)
    else:
        value[...] = array


def _digests(value: Any) -> tuple[int, int]:
    """One that depends on the order of the values, and one that adds up over any split of them."""
    with modes.without_overrides():
        leaves = [each for each in contents.leaves(value) if _is_array(each) or isinstance(each, int | float | str)]
        total = sum(
            contents.digest_of(each) if isinstance(each, str) else sketches.checksum(_array(each)) for each in leaves
        )
        return contents.digest_of(leaves), total % (1 << 64)
