"""Finds an attribute by which a dataset seeds its samples, and whose new value its persistent workers never get."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from instep.check import events
from instep.check.probes import datasets, draws, forking, journal, position
from instep.check.rng.probes import generators
from instep.check.shorten import loaders
from instep.instrument.probe import Probe

_Attributes = dict[tuple[int, str], int]  # by the layer of the dataset, and the name


class StaleSeedProbe(Probe):
    def __init__(self) -> None:
        super().__init__()
        self._in_workers: dict[int, _Attributes] = {}  # by loader, until one of them has been seen to change

    def install(self) -> None:
        self.keep(loaders.listen(began=self._began))

    @journal.shielded
    def _began(self, loader: Any, epochs: Any) -> None:
        if not loader.persistent_workers or isinstance(loader.dataset, IterableDataset):
            return
        now = _integers(loader.dataset)
        copied = self._in_workers.get(epochs.number, {}) if epochs.epoch else now
        stale = {key: value for key, value in copied.items() if now.get(key, value) != value}
        self._in_workers[epochs.number] = {key: value for key, value in copied.items() if key not in stale}
        if stale:
            forking.record_in_child(partial(_first_that_seeds, loader.dataset, stale, epochs.number, epochs.epoch))


def _integers(dataset: Any) -> _Attributes:
    fields = enumerate(getattr(each, "__dict__", {}) for each in datasets.layers(dataset))
    return {(layer, name): value for layer, each in fields for name, value in each.items() if type(value) is int}


def _first_that_seeds(dataset: Any, stale: _Attributes, loader: int, epoch: int) -> list[events.Event]:
    """Put each old value back, and see whether a sample's draws then begin from other states."""
    layers, states = list(datasets.layers(dataset)), _seeded_states(dataset)
    if states != _seeded_states(dataset):
        return []
    for (layer, name), value in stale.items():
        vars(layers[layer])[name] = value
        if _seeded_states(dataset)[:1] != states[:1]:
            return [events.StaleSeed(loader, epoch, name)]
    return []


def _seeded_states(dataset: Any) -> list[int]:
    """Before each draw for the first sample from a generator that was seeded for it."""
    states, serial = [], generators.seedings.count

    def record(call: draws.DrawCall, proceed: Callable[[], Any]) -> Any:
        if (stream := generators.NamedGenerator.of(call)).seeded.serial > serial:
            states.append(stream.state())
        return proceed()

    draws.only(record)
    position.thread.fetching = events.BatchKey(-1, 0, 0)
    dataset[0]
    return states
