"""Keeps the state from which each draw began, so that a resumed launch can be given the unbroken one's draws."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import get_worker_info

from instep.check.probes import draws, journal, position
from instep.check.resume import events
from instep.check.rng.probes.generators import NamedGenerator
from instep.instrument.journal import shielded
from instep.instrument.probe import Probe
from instep.library import generator_state
from instep.torch_compat import modes

_MOST_STATES = 2_000  # of one site; each takes up to 5 KB


class GeneratorStateProbe(Probe):
    def __init__(self, put_back: events.PutBack, directory: Path) -> None:
        super().__init__(journal.fail)
        self.counts: Counter[str] = Counter()  # by site
        self._put_back, self._directory = put_back, directory
        self._given: dict[str, list[Any]] | None = None
        self._unwritten: list[tuple[str, Any]] = []

    def install(self) -> None:
        self.keep(draws.intercept(self._draw, outermost=True), position.listen(backward=self._write))

    def _draw(self, call: draws.DrawCall, proceed: Callable[[], Any]) -> Any:
        if not position.process.in_backward and get_worker_info() is None:
            self._before(call)
        return proceed()

    @shielded
    def _before(self, call: draws.DrawCall) -> None:
        named, place = NamedGenerator.of(call), position.place()
        site = events.draw_site(place, named.name, call.name)
        number = self.counts[site]
        self.counts[site] += 1
        with modes.without_overrides(), suppress(NotImplementedError):  # random.SystemRandom has no state
            if self._put_back.draws_from:
                self._give(named.generator, site, number)
            elif number < _MOST_STATES:
                state = generator_state.get_state(named.generator)
                self._unwritten.append((site, state.numpy() if isinstance(state, torch.Tensor) else state))

    def _give(self, generator: Any, site: str, number: int) -> None:
        """The draws of a site are matched from the first resumed step, backwards and forwards."""
        if self._given is None:
            self._given = _read(Path(self._put_back.draws_from, events.DRAWS_FILE.format(position.rank())))
        offset = self._put_back.draw_offsets[position.rank()].get(site)
        if offset is not None and 0 <= number + offset < len(states := self._given[site]):
            state = states[number + offset]
            generator_state.set_state(
                generator, torch.from_numpy(state) if hasattr(generator, "manual_seed") else state
            )

    @shielded
    def _write(self) -> None:
        if self._unwritten:
            with open(self._directory / events.DRAWS_FILE.format(position.rank()), "ab") as file:
                file.write(pickle.dumps(self._unwritten))
            self._unwritten = []


def _read(path: Path) -> dict[str, list[Any]]:
    states: dict[str, list[Any]] = defaultdict(list)
    with suppress(FileNotFoundError, EOFError), open(path, "rb") as file:
        while True:
            for site, state in pickle.Unpickler(file).load():
                states[site].append(state)
    return states
