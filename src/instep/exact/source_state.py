"""A sampler or an IterableDataset that changes itself when it is read, and that a resumed script has built anew."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from instep.exact import held_data
from instep.exact.errors import some
from instep.library import generators, nested, seeds
from instep.library.distribute import SamplerDraw

Moved = dict[str, list[str]]  # for each attribute that reading changes, its digests before any epoch and after the last

_STARTED_OVER = (
    "the order of {} depends on the epochs before, through {}, and after the resume that has started over. Save and "
    "load it too, or compute the order from the number that set_epoch gets"
)


class SourceState:
    def __init__(self, source: Any, dataset: object, refuse: Callable[[str], None]) -> None:
        self._source, self._refuse = source, refuse
        self._shared = [dataset] * (dataset is not source)
        self._paths: dict[str, nested.Path] = {}
        self._before: dict[str, str] = {}
        self.lasts = True  # whether the script reads this same object in its other epochs

    def begin(self) -> None:
        self._before = self._digests()

    def end(self, moved: Moved) -> Moved:
        """After an epoch was read."""
        now = self._digests()
        changed = {name: [each, each] for name, each in self._before.items() if now.get(name, each) != each}
        return {name: [first, now.get(name, last)] for name, (first, last) in (changed | moved).items()}

    def is_restored(self, moved: Moved) -> bool:
        """After `begin`: whether it is as the saved run's last reading left it."""
        return any(first != last for first, last in moved.values()) and all(
            self._before.get(name) == last for name, (_, last) in moved.items()
        )

    def require_saved(self, moved: Moved, key: seeds.Key, samples: int) -> None:
        """After `begin`, in a resumed run. An attribute may be a mere log, so copies are read to find out."""
        names = [name for name, (first, last) in moved.items() if self._before.get(name) == first != last]
        if not (names and self.lasts):
            return
        orders = []
        with suppress(Exception):  # what cannot be copied cannot be tested
            first, second = self._copy(names), self._copy(names)
            draws = (SamplerDraw(each, key, generators.held_by(each)) for each in (first, second, second))
            orders = [held_data.digest(each.take(samples)) for each in draws]
        if orders and orders[0] == orders[1] != orders[2]:
            inner = getattr(self._source, "sampler", self._source)
            self._refuse(_STARTED_OVER.format(type(inner).__name__, some([name.lstrip(".") for name in names])))

    def _copy(self, names: list[str]) -> Any:
        duplicate, shared = copy.copy(self._source), {id(each): each for each in self._shared}
        for attribute in {self._paths[name][0] for name in names}:
            vars(duplicate)[attribute] = copy.deepcopy(vars(duplicate)[attribute], shared)
        # Two attributes may lead to one object, as in a BatchSampler whose arguments Lightning has recorded.
        vars(duplicate).update({name: shared.get(id(each), each) for name, each in vars(duplicate).items()})
        return duplicate

    def _digests(self) -> dict[str, str]:
        found = held_data.digests(self._source, settings=True, left_out=self._shared)
        self._paths = {nested.subscripts(path): path for path in found}
        return {name: found[path] for name, path in self._paths.items()}
