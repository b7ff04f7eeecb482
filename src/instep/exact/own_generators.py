"""Generators that the script made and draws from between steps. This notices if it has not saved them."""

from typing import Any

from torch.utils.data import DataLoader

from instep.library import control_flow, generator_state, generators
from instep.library.fingerprint import fingerprint

_DIGITS = 8


class OwnGenerators:
    """One that stands at a resume's first step where it stood at the run's first step has started over."""

    def __init__(self) -> None:
        self._watched: generators.Named | None = None
        self._first: dict[str, str] = {}  # by path, digests at the run's first step
        self._moved: set[str] = set()  # before the loaded state was saved
        self._drew: set[str] = set()  # before the run's first step
        self._before: dict[int, str] = {}  # by id, digests from which the script may draw before its next step

    def note(self) -> None:
        """While the script sets up."""
        held: dict[int, Any] = control_flow.held()
        self._before = {
            key: _digest(each) for key, each in held.items() if type(each) in generators.KINDS
        } | self._before

    def at_step(self, found: generators.Named) -> list[str]:
        """The paths of those that have started over."""
        if self._watched is not None:
            return []
        held = control_flow.held().values() if found else ()
        of_loaders = {id(vars(each).get("generator")) for each in held if issubclass(type(each), DataLoader)}
        self._watched = {path: each for path, each in found.items() if id(each) not in of_loaders}
        now = {path: _digest(each) for path, each in self._watched.items()}
        drew = {path for path, each in self._watched.items() if self._before.get(id(each), now[path]) != now[path]}
        again = [path for path in now if now[path] == self._first.get(path) and path in self._moved | drew]
        self._first, self._drew = now | self._first, self._drew | drew
        return again

    def state(self) -> dict[str, Any]:
        """Others are left out: one that draws only in shards need not be seeded, and differs from run to run."""
        moved = self._moved | {
            path for path, each in (self._watched or {}).items() if _digest(each) != self._first[path]
        }
        saved = {path: [self._first[path], path in moved] for path in moved | self._drew}
        return {"generators": saved} if saved else {}

    def load(self, state: dict[str, Any], between_epochs: bool) -> None:
        saved = state.get("generators", {})
        self._watched, self._first = None, {path: digest for path, (digest, _) in saved.items()}
        self._drew, self._moved, self._before = set(saved), {path for path, (_, moved) in saved.items() if moved}, {}
        if saved and between_epochs:
            self.note()


def _digest(generator: generators.Generator) -> str:
    return fingerprint(generator_state.get_state(generator))[:_DIGITS]
