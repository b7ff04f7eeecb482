"""The global generators between steps, and how a resumed script gets the draws that it had before.

A resumed script draws in up to three places before it takes a step, and each has its own stream:

- While it sets up, as for `random_split`. The generators are left alone until it has made its loaders and read
  `loader.epoch` as the saved run did.
- At the top of an epoch that was interrupted. They are seeded as after the epoch before, and must then arrive where
  they did in the saved run.
- Anywhere else it goes on from the save, with the generators as they were then.
"""

import base64
import json
import random
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset
from xxhash import xxh32_hexdigest

from instep.exact.doubts import Doubts
from instep.exact.script import draws
from instep.exact.script.loop_entries import LoopEntries
from instep.library import control_flow, generators, seeds
from instep.library.control_flow import LoopStatement, Stack
from instep.library.rng_state import RngState

States = dict[str, str]  # by the generator's name: its state as text, or a digest of that
_START = ("start",)
_DRAWS = "draws"  # the subject of a doubt, and what is observed at the entry of a loop
_MOST_MARKS = 64  # a script that makes more loaders before its first step spends no time on the others
_OTHER_DRAWS = (
    "the state was saved in the middle of an epoch, and the random numbers taken from the global generator of {} "
    "before this loop are not those that the epoch began with: the code at the end of the previous epoch used it "
    "too, or this script takes more. Call instep.seed(epoch) at the top of each epoch, or resume from a state saved "
    "at an epoch's end"
)
_SETUP_DRAWS = (
    "the script went on setting up after it had loaded the state, and the random numbers that it took there from the "
    "global generator of {} cannot be told from an epoch's, so they may differ from the saved run's. Load the state "
    "last, just before the loop over epochs"
)
_FIRST_USE = (
    "the script sets `{}` on first use, with random numbers from the global generator of {}, and after the resume it "
    "has done so again with other ones. Save and load that variable too, or set it before loading the state"
)
_SKIPPED_DRAWS = (
    "the script draws from the global generator of {} after its save, at {}, and {}. A resumed script does not run "
    "that line. Save last in the body of the loop"
)


class EpochStartDraws(NamedTuple):
    """The draws between the last seeding and the start of a loop over a loader."""

    key: seeds.Key
    reached: States  # digests, of the generators that were drawn from


class Setup(NamedTuple):
    """How far a script has come before its loop over epochs."""

    loaders: int = 0
    read_epoch: bool = False

    def reaches(self, other: "Setup") -> bool:
        return self.loaders >= other.loaders and self.read_epoch >= other.read_epoch


@dataclass
class _Resume:
    key: seeds.Key  # of the last seeding before the save
    drawn: States  # the generators that were drawn from since
    top: EpochStartDraws | None  # of the interrupted epoch
    deferred: EpochStartDraws | None  # takes the place of `top` if the script reads `loader.epoch`
    waiting: bool = False  # for the setup's draws
    spared: Collection[str] = ()  # generators that only the setup draws from, and has yet to
    unsure: Collection[str] = ()  # generators that the setup, an epoch or both have yet to draw from
    held: Collection[int] = ()  # the ids of the script's objects, if there are such generators
    shifts: draws.Lines = field(default_factory=dict)  # see draws.AfterSave
    feeds: draws.Lines = field(default_factory=dict)
    at: Stack = ()  # where the script stood when the generators were put in place
    start: States | None = None  # digests, from before the draws that are to be checked


class RngStreams:
    def __init__(
        self, seed: int, device: torch.device, owned: generators.Named, doubts: Doubts, entries: LoopEntries
    ) -> None:
        self._seed, self._device, self._owned, self._doubts, self._entries = seed, device, owned, doubts, entries
        self._key: seeds.Key = _START
        self._progress = Setup()
        self._marks: list[tuple[Setup, Stack, States]] | None = []  # until the first step
        self._setup = self._setup_draws = Setup()  # where the setup ends, and where its draws have ended
        self._first: States = {}  # digests after the draws before the first loop, if nothing marks those as the setup's
        self._recurring: set[str] | None = None  # the generators that are drawn from before later epochs too
        self._doubtful: set[str] = set()  # those of `_first` whose draws this resume took for an epoch's
        self._tops: dict[LoopStatement | None, tuple[Stack, EpochStartDraws | None]] = {}
        self._resume: _Resume | None = None

    def reseed(self, *key: int | str) -> None:
        self._key = key
        seeds.reseed((self._seed, *key), self._owned, self._device)

    @contextmanager
    def untouched(self) -> Iterator[States]:
        before = self._states()
        try:
            yield before
        finally:
            self._restore(before)

    def mark(self, stack: Stack, made_loader: bool) -> None:
        """The script has made a loader, or has read `loader.epoch`."""
        before = self._progress
        self._progress = Setup(before.loaders + made_loader, before.read_epoch or not made_loader)
        if self._progress == before:
            return
        if self._marks is not None and len(self._marks) < _MOST_MARKS:
            self._marks.append((self._progress, stack, _digests(self._states())))
        if not (resume := self._resume):
            return
        switches = not made_loader and resume.deferred is not None
        if switches:
            resume.top, resume.deferred = resume.deferred, None
        if resume.waiting and made_loader and not self._progress.reaches(self._setup_draws):
            return
        in_setup = self._progress.loaders <= self._setup.loaders if made_loader else self._setup.read_epoch
        if resume.waiting or switches or in_setup:
            self._position(resume)  # which also discards what only a resumed script draws

    @property
    def epoch_loops(self) -> Collection[object]:
        return self._tops.keys()

    @property
    def wants_marks(self) -> bool:
        return self._marks is not None or self._resume is not None

    def begin_loop(
        self, stack: Stack, loop: LoopStatement | None, pulled: bool, dataset: object
    ) -> tuple[EpochStartDraws | None, str]:
        """The draws that lead to a loop over a loader, and what is wrong if a resume has not repeated its own.

        `loop` is the script's loop over epochs. `pulled` says that `next()` began this one, through a generator.
        """
        resume = self._resume
        problem = self._review(resume, loop, dataset) if resume else ""
        if resume and resume.spared:
            self._restore({name: state for name, state in self._saved(resume).items() if name in resume.spared})
        earlier, its_top = self._tops.get(loop, (None, None))
        goes_on = earlier is not None and _offsets(earlier) < _offsets(stack)  # this epoch began with another loader
        top = resume.top if resume and resume.top else self._top(loop, pulled)
        if earlier is not None and not (goes_on or resume or pulled) and loop == next(iter(self._tops)):
            drawn = top.reached if top else {}
            if missing := sorted(self._doubtful - drawn.keys()):
                problem = _SETUP_DRAWS.format(" and ".join(missing))
            self._recurring, self._doubtful = drawn.keys() | (self._recurring or ()), set()
            self._doubts.pop(_DRAWS, None)
        if resume and (resume.top or not pulled):
            resume.spared = ()
            self._go_on(resume)  # for a script that holds an iterator, and draws before each `next()`
        if loop:
            self._tops[loop] = stack, (top := top or (its_top if goes_on else None))
        return top, problem

    def _top(self, loop: LoopStatement | None, pulled: bool) -> EpochStartDraws | None:
        reached = _digests(self._drawn())
        if self._marks is not None and self._key == _START:
            after_setup = self._end_setup(loop)
            self._first = {name: each for name, each in reached.items() if each != after_setup[name]}
            # Before a first step that is pulled, a draw is as likely to be that step's.
            reached = self._first = {} if pulled else self._first
        return EpochStartDraws(self._key, reached) if reached else None

    def after_reseeding(self) -> None:
        """`run.map` or a look at a batch has seeded the generators, which is not where an interrupted epoch began."""
        if self._resume and self._resume.top and self._resume.top.key != _START:
            self._position(self._resume)

    def end_resume(self) -> None:
        self._resume = self._marks = None

    def state(self, step: int, top: EpochStartDraws | None, deferred: bool, with_draws: bool) -> dict[str, Any]:
        """Only what differs from a script that draws nothing between steps and saves after one."""
        state = {
            "key": None if self._key == _after(step) else self._key,
            "drawn": self._drawn() if with_draws else None,
            "deferred" if deferred else "top": top,
            "first": [self._first, None if self._recurring is None else sorted(self._recurring)]
            if self._first
            else None,
            "setup": [*map(int, self._setup), *map(int, self._setup_draws)] if any(self._setup) else None,
        }
        return {name: value for name, value in state.items() if value}

    def load(self, step: int, state: dict[str, Any]) -> None:
        top, deferred = (
            EpochStartDraws(tuple(each[0]), each[1]) if each else None for each in map(state.get, ("top", "deferred"))
        )
        resume = self._resume = _Resume(tuple(state.get("key", _after(step))), state.get("drawn", {}), top, deferred)
        resume.shifts, resume.feeds = state.get("skipped", ({}, {}))
        if not step and resume.key == _START:  # saved before the setup was known to have ended
            self._resume = None
            self._go_on(resume)
            return
        numbers = state.get("setup", [0] * 4)
        self._setup, self._setup_draws = Setup(*numbers[:2]), Setup(*numbers[2:])
        self._marks = None
        self._first, recurring = state.get("first", ({}, None))
        self._recurring = None if recurring is None else set(recurring)
        if self._key == _START and not (top and top.key == _START):
            now = _digests(self._states())
            pending = {name for name, each in self._first.items() if now.get(name) != each}
            resume.unsure = pending if recurring is None else pending.intersection(recurring)
            resume.spared, self._doubtful = pending - resume.unsure, pending if recurring is None else set()
        if self._progress.read_epoch and self._key != _START:  # a run that goes back to a state reads it again
            self._progress = self._progress._replace(read_epoch=False)
        if self._key == _START and not self._progress.reaches(self._setup_draws):
            resume.waiting, resume.start = True, _digests(self._states())
        else:
            self._position(resume)

    def _position(self, resume: _Resume) -> None:
        """Put the generators where the script's next draws came from."""
        spared = {name: state for name, state in self._states().items() if name in resume.spared}
        if not resume.top:
            self._go_on(resume)
        elif resume.top.key != _START or self._key != _START:  # in the first epoch, the script repeats all its draws
            self.reseed(*resume.top.key)
        self._restore(spared)
        resume.waiting, resume.start = False, _digests(self._states())
        resume.at = control_flow.stack()
        resume.held = set(control_flow.held()) if resume.unsure else ()
        if resume.unsure:
            self._entries.watch(_DRAWS, lambda: _digests(self._states()))

    def _go_on(self, resume: _Resume) -> None:
        self.reseed(*resume.key)
        self._restore(resume.drawn)

    def _saved(self, resume: _Resume) -> States:
        return self._seeded(resume.key) | resume.drawn

    def _review(self, resume: _Resume, loop: LoopStatement | None, dataset: object) -> str:
        """A generator that the script has not drawn from again had its draws in code that a resume does not repeat."""
        start, resume.start = resume.start, None
        if not start:
            return ""
        drawn = {name: each for name, each in _digests(self._states()).items() if each != start[name]}
        self._doubtful &= drawn.keys()
        libraries = {name.partition(".")[0] for name in drawn}
        for name in sorted(resume.feeds.keys() - libraries | resume.shifts.keys() & libraries):
            effect = "the loss depends on that" if name in resume.feeds else "the next epoch draws from it too"
            return _SKIPPED_DRAWS.format(name, (resume.shifts | resume.feeds)[name], effect)
        if loop and (unsure := sorted(drawn.keys() & resume.unsure)):
            if resume.at and draws.before_loop(resume.at, loop).keys() & {name.partition(".")[0] for name in unsure}:
                return _SETUP_DRAWS.format(" and ".join(unsure))
            lasting = loop.unchanged(in_lists=True).difference(resume.held)
            if any(id(each) in lasting for each in _underlying(dataset)):  # it was built after the load
                return _SETUP_DRAWS.format(" and ".join(unsure))
            top = draws.at_top(loop)
            if early := self._drawn_in_setup(unsure, start, loop, top):
                return _SETUP_DRAWS.format(" and ".join(early))
            for library, place in top.on_first_use:
                if any(name.startswith(library) for name in self._doubtful) and id(place.value) not in resume.held:
                    return _FIRST_USE.format(place.label, library)
        wrong = (
            [name for name, each in resume.top.reached.items() if drawn.get(name, each) != each] if resume.top else []
        )
        return _OTHER_DRAWS.format(" and ".join(wrong)) if wrong else ""

    def _drawn_in_setup(self, names: list[str], start: States, loop: LoopStatement, top: draws.Top) -> list[str]:
        """Those of these generators that moved between `start` and the loop, also by a library's draws."""
        entry = self._entries.at(_DRAWS, loop)
        early = [name for name in names if entry and entry[name] != start[name]]
        if sure := [name for name in early if name.partition(".")[0] not in top.seeded]:
            return sure
        # If the epoch seeds it, only the setup's own values are other ones, and a library may not use them.
        if early or not entry:  # no later epoch shows more
            self._doubts["the setup"] = _SETUP_DRAWS.format(" and ".join(early or names))
        elif once := [name for name in names if name in self._doubtful and name.partition(".")[0] in top.by_history]:
            self._doubts[_DRAWS] = _SETUP_DRAWS.format(" and ".join(once))
        return []

    def _end_setup(self, loop: LoopStatement | None) -> States:
        """The generators' digests at its end."""
        last = _digests(self._seeded(self._key))
        for progress, stack, digests in self._marks or ():
            if loop and loop.holds(stack):
                break
            self._setup = progress
            if digests != last:
                self._setup_draws, last = progress, digests
        return last

    def _drawn(self) -> States:
        now, seeded = self._states(), self._seeded(self._key)
        return {name: state for name, state in now.items() if state != seeded[name]}

    def _seeded(self, key: seeds.Key) -> States:
        with self.untouched():
            seeds.reseed((self._seed, *key), {}, self._device)
            return self._states()

    def _states(self) -> States:
        host = RngState.capture(devices=False)
        states = {"random": json.dumps(host.python), "numpy": json.dumps(host.numpy), "torch": _text(host.cpu)}
        if self._device.type == "cuda":
            states["torch.cuda"] = _text(torch.cuda.get_rng_state(self._device))
        return states

    def _restore(self, states: States) -> None:
        if "random" in states:
            version, words, spare = json.loads(states["random"])
            random.setstate((version, tuple(words), spare))
        if "numpy" in states:
            np.random.set_state(json.loads(states["numpy"]))
        if "torch" in states:
            torch.set_rng_state(_tensor(states["torch"]))
        if "torch.cuda" in states and self._device.type == "cuda":
            torch.cuda.set_rng_state(_tensor(states["torch.cuda"]), self._device)


def _after(step: int) -> seeds.Key:
    return "after", step - 1, 0


def _underlying(dataset: object) -> Iterator[object]:
    yield dataset
    if isinstance(dataset, Subset | ConcatDataset):
        for each in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            yield from _underlying(each)


def _offsets(stack: Stack) -> list[int]:
    return [offset for _, offset in stack]


def _digests(states: States) -> States:
    return {name: xxh32_hexdigest(state.encode()) for name, state in states.items()}


def _text(state: torch.Tensor) -> str:
    return base64.b64encode(state.numpy().tobytes()).decode()


def _tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)
