"""Which saved place belongs to which loader."""

import json
import warnings
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from instep.training.exact.errors import ExactError
from instep.training.exact.order import Cursor
from instep.training.seeds import Key


class Cursors(dict[str, Cursor]):
    """A loader is known by its name, or else by its sizes. So one that is rebuilt for each epoch goes on counting."""

    def __init__(self) -> None:
        super().__init__()
        self._datasets: dict[str, list[Callable[[], Any]]] = {}
        self._claimed: set[str] = set()
        self._interrupted = ""  # the loader that was in use when the loaded state was saved
        self._latest = ""

    def __missing__(self, name: str) -> Cursor:
        return self.setdefault(name, Cursor())

    def claim(self, dataset: object, kind: str, name: str | None) -> tuple[str, Key]:
        """A new loader's name, and what sets its random streams apart from those of others like it."""
        distinction: Key = ()
        if name is not None:
            kind, distinction = f"{name}: {kind}", (name,)
        else:
            known = self._datasets.setdefault(kind, [])
            number = next((number for number, held in enumerate(known) if held() is dataset), len(known))
            if number == len(known):
                known.append(_reference(dataset))
            if number:
                kind, distinction = f"{kind} #{number + 1}", (number,)
        self._claimed.add(kind)
        return kind, distinction

    def begin(self, name: str, steps: int | None) -> None:
        """A loader with that many steps an epoch starts an iteration."""
        if self._interrupted and self._interrupted not in self._claimed and not self[name].position:
            self._object(name)
        cursor, self._interrupted, self._latest = self[name], "", name
        # Left at its last step, an epoch is over. A restored one still gets its empty turn, so that the script's
        # code for the end of that epoch runs.
        if cursor.position and cursor.position == steps and not cursor.restored:
            cursor.next_epoch()
        cursor.restored = False

    def _object(self, name: str) -> None:
        problem = f"the state was saved with a loader of [{self._interrupted}], and this one is of [{name}]"
        remedy = "If the script builds a new dataset for each epoch, give its loader a fixed name="
        if self[self._interrupted].position:
            raise ExactError(
                f"{problem}, so it cannot go on mid-epoch. Keep the dataset and the global batch size, or change them "
                f"from a state saved between epochs. {remedy}"
            )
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
