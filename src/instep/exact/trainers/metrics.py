"""torchmetrics' metrics: each micro-batch updates an empty state, and all ranks add those up in one order."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from instep.exact.trainers.patches import Patches, require_names
from instep.torch_compat.frameworks import metrics as internals

_COMBINE: dict[str, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


class Update(NamedTuple):
    states: dict[str, Any]
    updates: int
    batch_value: Any


class Metrics:
    def __init__(self, model: nn.Module) -> None:
        kind = _metric_class()
        found = {name: each for name, each in model.named_modules() if kind and isinstance(each, kind)}
        for each in found.values():
            require_names(each, internals.NAMES, internals.TESTED)
        self._reductions = {name: internals.reductions(each) for name, each in found.items()}
        self.additive = {name: each for name, each in found.items() if _is_additive(each, self._reductions[name])}
        self.others = {name: each for name, each in found.items() if name not in self.additive}

    def empty(self) -> dict[str, dict[str, Any]]:
        """Before a micro-batch. The result is for `take`."""
        before = {}
        for name, metric in self.additive.items():
            fields = vars(metric)
            fresh = {state: _empty(fields[state], how) for state, how in self._reductions[name].items()}
            fresh |= {internals.UPDATES: 0, internals.BATCH_VALUE: None, internals.COMPUTED: None}
            before[name] = {key: fields[key] for key in fresh}
            fields.update(fresh)
        return before

    def take(self, before: dict[str, dict[str, Any]]) -> dict[str, Update]:
        """After it: what it added, which the metrics then no longer hold."""
        updates = {}
        for name, metric in self.additive.items():
            update = self._read(name)
            if update.updates or update.batch_value is not None:
                updates[name] = update
            vars(metric).update(before[name])
        return updates

    def add(self, name: str, updates: list[Update]) -> None:
        """Nothing is changed in place, since the metrics of a collection share their states."""
        fields = vars(self.additive[name])
        for update in updates:
            for state, value in update.states.items():
                old, how = fields[state], self._reductions[name][state]
                fields[state] = [*old, *value] if isinstance(old, list) else _COMBINE[str(how)](old, value)
            fields[internals.UPDATES] += update.updates
        values = [each.batch_value for each in updates]
        if len(values) > 1 and all(isinstance(each, Tensor) and each.numel() == 1 for each in values):
            values = [torch.stack(values).float().mean(0)]
        fields.update({internals.BATCH_VALUE: values[-1], internals.COMPUTED: None})

    def count_other_updates(self) -> dict[str, int]:
        return {name: getattr(metric, internals.UPDATES) for name, metric in self.others.items()}

    def state(self, name: str) -> tuple[dict[str, Any], int]:
        return self._read(name)[:2]

    def load(self, name: str, states: dict[str, Any], updates: int) -> None:
        vars(self.additive[name]).update({**states, internals.UPDATES: updates, internals.COMPUTED: None})

    def _read(self, name: str) -> Update:
        fields = vars(self.additive[name])
        states = {state: fields[state] for state in self._reductions[name]}
        return Update(states, fields[internals.UPDATES], fields[internals.BATCH_VALUE])


def stop_syncing(patches: Patches) -> None:
    """Every rank holds the whole state, so a sum over the ranks would count it several times."""
    if kind := _metric_class():
        patches.wrap(kind, "sync", lambda sync, metric, *args, **kwargs: sync(metric, should_sync=False))


def _metric_class() -> Any:
    return getattr(sys.modules.get("torchmetrics"), "Metric", None)


def _is_additive(metric: Any, reductions: dict[str, str | None]) -> bool:
    return all(
        how in ("cat", None) if isinstance(vars(metric).get(state), list) else how in _COMBINE
        for state, how in reductions.items()
    )


def _empty(state: Any, how: str | None) -> Any:
    return [] if isinstance(state, list) else torch.zeros_like(state) if how == "sum" else state.clone()
