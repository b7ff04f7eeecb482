"""What the record's probes share: whether they are on, where the job is, and the way to add an event."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import torch
from torch.utils.data import get_worker_info

from instep.instrument import user_code
from instep.instrument.graph_capture import Captures
from instep.instrument.journal import shielded
from instep.instrument.models import ModelRegistry
from instep.instrument.probe import Probe
from instep.record import events
from instep.record.in_rank import reading
from instep.record.in_rank.event_queue import CHUNK, EventQueue, Parts
from instep.record.in_rank.parameters import Parameters
from instep.record.in_rank.reading import Reading
from instep.report.places import Place
from instep.torch_compat import autograd, observing

P = ParamSpec("P")
T = TypeVar("T")


class Recorder:
    def __init__(self, folder: Path, plan: events.RecordPlan) -> None:
        self.folder, self.plan = folder, plan
        self.captures = Captures()
        self.registry = ModelRegistry()
        self.begin()

    def begin(self) -> None:
        """Also in a forked child, which has a record of its own or none."""
        self.queue = EventQueue(self.folder, self.plan)
        self.thread = threading.main_thread().ident
        self.on = self.ended = self.stepping = False
        self.stock_step = False  # none of the user's code runs between the optimizer's first operation and its end
        self.phase: events.Phase = "other"
        self.module = ""  # the innermost one that is running
        self.backward_frame: FrameType | None = None  # the user's frame that waits for backward
        self.backward_place: Place | None = None
        self.parameters = Parameters()
        self.sharded = False  # this rank has only a part of some parameter
        self.variables: dict[str, Any] = {}  # the script's globals
        self._sites: dict[tuple[Any, ...], int] = {}
        self.writers: dict[int, tuple[int, ...]] = {}  # this step's operations, by the storage that they wrote
        self.in_transit: dict[int, tuple[int, tuple[int, ...]]] = {}  # a collective's site and sources, by its buffer
        self._kept: list[object] = []  # alive, so that their ids stay theirs
        self._places: dict[Place, Place] = {}
        self._states: dict[str, int] = {}

    def switch(self, on: bool) -> None:
        self.on = on and not self.ended
        if self.plan.depth == "op":
            observing.set_observing(self.on)

    def watching(self) -> bool:
        """What another thread does belongs to no step in particular, so it would differ between equal runs."""
        return self.may_read() and (threading.get_ident() == self.thread or autograd.in_backward())

    def may_read(self) -> bool:
        if get_worker_info():
            self.abstain()
        return self.on and not (observing.is_jit_tracing() or observing.compile_context() or self.captures.any())

    def sign_of_training(self, frame: FrameType | None) -> None:
        self.queue.sign_of_training()
        if frame and not self.variables:
            scopes = [each.f_globals for each in user_code.user_frames(frame)]
            self.variables = next((each for each in scopes if each.get("__name__") == "__main__"), scopes[-1])

    def site(
        self,
        kind: events.Kind,
        name: str,
        frame: FrameType | None,
        phase: events.Phase,
        decisive: bool = True,
        module: str = "",
        node: str = "",
        place: Place | None = None,
        caveat: events.Caveat = "",
        own_generator: bool = False,
    ) -> int:
        caller = frame.f_back if frame and kind == "op" else None
        if caller and user_code.is_user_file(caller.f_code.co_filename):
            where: object = id(frame.f_code), frame.f_lasti, id(caller.f_code), caller.f_lasti  # type: ignore[union-attr]
        else:
            caller, where = None, (id(frame.f_code), frame.f_lasti) if frame else id(place)
        key = kind, name, where, phase, decisive, module, node, caveat, own_generator
        if (number := self._sites.get(key)) is None:
            self._kept += frame.f_code if frame else place, caller and caller.f_code
            place = self.place_of(frame) if frame else place
            called_from = self.place_of(caller) if caller else None
            site = events.Site(kind, name, phase, decisive, place, module, node, caveat, own_generator, called_from)
            number = self._sites[key] = self.queue.site(site)
        return number

    def place_of(self, frame: FrameType) -> Place:
        """Always the same object for the same place, which is cheaper to look up by."""
        place = user_code.place_of(frame)
        return self._places.setdefault(place, place)

    def add(
        self,
        site: int,
        outputs: Parts,
        sample: torch.Tensor | None = None,
        inputs: Parts = 0,
        constants: Parts = 0,
        generator: Parts = 0,
        read: Reading | None = None,
    ) -> int:
        """Link the event to the operations that wrote what it `read`, and return its position within the step."""
        queue, writers = self.queue, self.writers
        arrivals = self._arrivals(read) if read and self.in_transit else ()
        position = queue.flushed + len(queue.rows)
        for arrival in arrivals:
            queue.links += position, arrival
        if read and writers:
            for storage in read.storages:
                for writer in writers.get(storage, ()):
                    queue.links += position, writer
        queue.rows.append((site, queue.layout(sample), inputs, constants, generator, outputs))
        if len(queue.rows) >= CHUNK:
            queue.flush()
        return position

    def _arrivals(self, read: Reading) -> list[int]:
        """A collective's buffers are filled by another thread or stream, so its event waits until the job reads one."""
        positions = []
        if not self.in_transit.keys().isdisjoint(read.storages):
            for storage, parts in read.by_storage():
                if storage in self.in_transit:
                    site, sources = self.in_transit[storage]
                    following = self.queue.flushed + len(self.queue.rows)
                    self.queue.links += [end for source in sources for end in (following, source)]
                    positions.append(self.add(site, parts, inputs=parts))
        return positions

    def add_reading(self, site: int, found: Reading, generator: Parts = 0) -> None:
        self.add(site, found.parts, found.first, 0, 0, generator, found)

    def add_value(
        self, kind: events.Kind, name: str, frame: FrameType | None, phase: events.Phase, found: Reading
    ) -> None:
        self.add_reading(self.site(kind, name, frame, phase, caveat="unreadable" if found.unread else ""), found)

    def moved_generators(self) -> dict[str, int]:
        """One that the job never uses is seeded anew in each run, and makes no difference."""
        before, self._states = self._states, reading.global_states()
        return {name: state for name, state in self._states.items() if before.get(name, state) != state}

    def abstain(self) -> None:
        self.ended = True
        self.switch(False)

    def end(self, error: str = "") -> None:
        if not self.ended:
            self.abstain()
            self.queue.close(error)

    def fail(self, error: Exception, function: str = "") -> None:
        self.abstain()
        reason = f"recording stopped at step {self.queue.step}: {error!a}"
        print(f"instep: {reason}", file=sys.stderr)
        with suppress(Exception):
            self.queue.give_up(reason)


class RecordProbe(Probe):
    """If one fails, the whole record ends with a gap."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder.fail)
        self.recorder = recorder


def observer(method: Callable[P, T]) -> Callable[P, T | None]:
    """For a method of a `RecordProbe`. The job's modes do not see it, and its failure is not the job's."""
    return shielded(method, without_overrides=True)
