"""Which saved place belongs to which loader."""

import itertools
import json
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from instep.training.exact.errors import ExactError
from instep.training.exact.order import Cursor

_FROM_AN_EPOCHS_END = "Keep the dataset and the global batch size, or change them from a state saved between epochs"


@dataclass(eq=False)
class Claim:
    """A loader's hold on a place. Its name also keys the loader's order and random streams."""

    name: str
    number: int  # in the order of creation


class Cursors(dict[str, Cursor]):
    """A loader is known by its name, or else by its sizes. So one that is rebuilt for each epoch goes on counting."""

    def __init__(self) -> None:
        super().__init__()
        self._datasets: dict[str, list[Callable[[], Any]]] = {}
        self._claimed: set[str] = set()
        self._numbers = itertools.count()
        self._unused: list[Claim] = []
        self._interrupted = ""  # the loader that was in use when the loaded state was saved
        self._latest = ""

    def __missing__(self, name: str) -> Cursor:
        return self.setdefault(name, Cursor())

    def claim(self, dataset: object, kind: str, name: str | None) -> Claim:
        if name is None:
            known = self._datasets.setdefault(kind, [])
            number = next((number for number, held in enumerate(known) if held() is dataset), len(known))
            if number == len(known):
                known.append(_reference(dataset))
            name = f"{kind} #{number + 1}" if number else kind
        self._claimed.add(name)
        self._unused.append(claim := Claim(name, next(self._numbers)))
        return claim

    def begin(self, claim: Claim, sizes: str, steps: int | None) -> None:
        """A loader with that many steps an epoch starts an iteration."""
        self._separate(claim)
        name = claim.name
        if self._interrupted and self._interrupted not in self._claimed and not self[name].position:
            self._object(name)
        cursor, self._interrupted, self._latest = self[name], "", name
        if cursor.position and cursor.restored and cursor.sizes != sizes:
            raise ExactError(
                f"the state was saved in the middle of an epoch of {cursor.sizes}, and this loader has {sizes}. "
                f"{_FROM_AN_EPOCHS_END}"
            )
        # Left at its last step, an epoch is over. A restored one still gets its empty turn, so that the script's
        # code for the end of that epoch runs.
        if cursor.position and not cursor.restored and (cursor.position == steps or cursor.sizes != sizes):
            cursor.next_epoch()
        cursor.restored, cursor.sizes = False, sizes

    def _separate(self, claim: Claim) -> None:
        """A loader that is still in use was not replaced by later ones like it, so those get places of their own."""
        self._unused = [each for each in self._unused if each is not claim]
        later = [each for each in self._unused if each.name == claim.name and each.number > claim.number]
        for number, each in enumerate(later, 2):
            each.name = f"{claim.name}, loader {number}"
            self._claimed.add(each.name)

    def _object(self, name: str) -> None:
        problem = f"the state was saved with a loader of [{self._interrupted}], and this one is of [{name}]"
        remedy = "If the script builds a new dataset for each epoch, give its loader a fixed name="
        if self[self._interrupted].position:
            raise ExactError(f"{problem}, so it cannot go on mid-epoch. {_FROM_AN_EPOCHS_END}. {remedy}")
        warnings.warn(f"{problem}, which starts at epoch {self[name].epoch}. {remedy}", stacklevel=3)

    def dumps(self) -> str:
        places = {name: cursor.state() for name, cursor in self.items() if cursor.epoch or cursor.position}
        return json.dumps({"latest": self._latest if self._latest in places else "", "places": places}, sort_keys=True)

    def loads(self, text: str) -> None:
        state = json.loads(text)
        places = {name: replace(Cursor(*place), restored=True) for name, place in state["places"].items()}
        self.clear()
        self.update(places)
        self._interrupted = self._latest = state["latest"]


def _reference(dataset: object) -> Callable[[], Any]:
    try:
        return weakref.ref(dataset)
    except TypeError:  # a list, for one
        return lambda: dataset
