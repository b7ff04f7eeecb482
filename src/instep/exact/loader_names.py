"""Which name a loader goes by. It keys the loader's order, its random streams and its position in a state."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from instep.exact.script.loop_entries import LoopEntries
from instep.library import control_flow
from instep.library.control_flow import LoopStatement, Stack

_DATASETS = "datasets"  # what is observed at the entry of a loop


@dataclass(eq=False)
class LoaderIdentity:
    name: str
    number: int  # in the order of creation
    kind: str | None  # its sizes and how it samples, unless the script named it
    made_at: Stack
    in_outer_loop: bool = False  # it was made in a loop, but not in the one that iterates it


class LoaderNames:
    """A loader without a name is known by its kind and its dataset, and datasets of one kind by their order.

    So a loader that is rebuilt on one dataset goes on counting. A resumed script does not build the datasets of earlier
    epochs again, and their numbers are passed over.
    """

    def __init__(self, entries: LoopEntries) -> None:
        self._entries = entries
        self._used_once: set[str] = set()  # before the loaded state was saved, and perhaps meant for that epoch alone
        self.in_use: set[str] = set()
        self.single_use: set[str] = set()  # whose dataset is built in the loop over epochs
        self._datasets: dict[str, list[Callable[[], Any]]] = {}
        self._numbers = itertools.count()
        self._unused: list[LoaderIdentity] = []
        self._used: set[str] = set()
        self._rebuilt: dict[tuple[str, Stack], str] = {}  # the latest name of a kind that was made at a place
        self._restored: set[str] = set()
        self._finished: set[str] = set()
        self._passed_over: set[str] = set()  # kinds

    def identify(self, dataset: object, kind: str, name: str | None, made_at: Stack) -> LoaderIdentity:
        identity = LoaderIdentity(name or "", next(self._numbers), kind if name is None else None, made_at)
        if name is None:
            known = self._datasets.setdefault(kind, [])
            number = next((number for number, held in enumerate(known) if held() is dataset), None)
            if number is None:
                while _name(kind, len(known)) in self._finished:
                    known.append(lambda: None)
                    self._passed_over.add(kind)
                number = len(known)
                known.append(_reference(dataset))
            identity.name = _name(kind, number)
        self.in_use.add(identity.name)
        self._unused.append(identity)
        return identity

    def use(self, identity: LoaderIdentity, dataset: object, loops: list[LoopStatement]) -> bool | None:
        """A loop over the loader starts in these loops. False if a resume gave it a wrong name; None if it may have."""
        first = identity in self._unused
        self._separate(identity)
        if not first or identity.kind is None or not any(loop.holds(identity.made_at) for loop in loops):
            return True
        if not loops[0].holds(identity.made_at):
            identity.in_outer_loop = True
            return True
        name, again, nested = identity.name, identity.name in self._used, len(loops) > 1
        previous = self._rebuilt.get((identity.kind, identity.made_at), name)
        self._rebuilt[identity.kind, identity.made_at] = name
        self._used.add(name)
        if again:
            self.single_use.discard(name)
            return identity.kind not in self._passed_over
        # One of a list of datasets is that iteration's own, unless an outer loop goes through the list again.
        if name not in self._restored and id(dataset) not in loops[0].unchanged(in_lists=nested):
            self.single_use.add(name)
        if name in self._used_once and previous == name and not nested:
            return _lasts(dataset, self._entries.at(_DATASETS, loops[0]))
        if previous == name or nested or previous in self.single_use:
            return True
        self.single_use |= {previous, name}
        return previous not in self._restored

    def load(self, names: set[str], single_use: set[str], unfinished: set[str], of_one_epoch: set[str]) -> None:
        self._used_once = of_one_epoch - unfinished - single_use - self.in_use
        if self._used_once:
            self._entries.watch(_DATASETS, _datasets)
        # A run that goes back to a state builds those datasets again that were in use then, or came later.
        rebuilt = self.single_use - (single_use - unfinished)
        for kind, known in self._datasets.items():
            while known and _name(kind, len(known) - 1) in rebuilt:
                known.pop()
        self.single_use, self._finished, self._restored = single_use, single_use - unfinished, names
        self._used.clear()
        self._rebuilt.clear()

    def _separate(self, identity: LoaderIdentity) -> None:
        """A loader that is still in use was not replaced by later ones like it, so those get places of their own."""
        self._unused = [each for each in self._unused if each is not identity]
        later = [each for each in self._unused if each.name == identity.name and each.number > identity.number]
        for number, each in enumerate(later, 2):
            each.name = f"{identity.name}, loader {number}"
            self.in_use.add(each.name)


def _datasets() -> dict[tuple[int, object], Callable[[], Any]]:
    """What the script holds that may be one, by where it is held."""
    found = control_flow.held_at().items()
    return {place: _reference(each) for place, each in found if _may_be_dataset(each)}


def _may_be_dataset(value: object) -> bool:
    kind = type(value)
    is_placeholder = kind in (list, tuple, dict, str) and not value
    return not is_placeholder and (hasattr(kind, "__getitem__") or hasattr(kind, "__iter__"))


def _lasts(dataset: object, at_entry: dict[tuple[int, object], Callable[[], Any]] | None) -> bool | None:
    """Whether it is from before the loop. None if it may have been made on first use, and be kept."""
    if at_entry is None:
        return None
    if any(each() is dataset for each in at_entry.values()):
        return True
    has_replaced = any(each is dataset and place in at_entry for place, each in control_flow.held_at().items())
    return False if has_replaced else None


def _name(kind: str, number: int) -> str:
    return f"{kind} #{number + 1}" if number else kind


def _reference(dataset: object) -> Callable[[], Any]:
    try:
        return weakref.ref(dataset)
    except TypeError:  # a list, for one
        return lambda: dataset
