"""State in the script's variables that passes from one shard to the next, or differs by rank, and changes the loss.

The source of the loop over shards says which places may reach the loss. Only if one of those changes while shards run,
or differs between ranks, is a shard repeated, and only if its bits then differ is the script refused.
"""

import copy
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from inspect import CO_GENERATOR
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from instep.exact.control_channel import ControlChannel
from instep.exact.errors import ExactError, some
from instep.exact.script import library_state, source
from instep.exact.script.data_flow import SourceDataFlow
from instep.exact.script.places import MISSING, VariablePath
from instep.exact.script.snapshot import NUMBERS, VariableSnapshot
from instep.library import control_flow
from instep.library.fingerprint import fingerprint
from instep.library.generators import is_scripts

Receiver = Callable[[int, Tensor], None]

_SILENT_REPEATS = 16  # for a counter, before the script is told what they cost
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_REMEDY = (
    "Each rank sees only its own shards, so the result would depend on the number of ranks: update it between steps, "
    "from values that all ranks have, such as run.step and step.loss, and count shards by step.shard"
)


class CarriedState:
    """Lasts as long as the run."""

    def __init__(self, model: nn.Module, is_ignored: Callable[[str], bool]) -> None:
        self.of_model = frozenset(map(id, model.modules()))
        self.differing: list[str] = []  # by rank, so that the next shard loop verifies
        self.counters: dict[str, tuple[Any, Any]] = {}  # each one's value before any shard, and after the latest
        self.module_numbers: set[str] = set()  # attributes that have changed once, as a cache's size does
        self.tested: set[str] = set()  # a library's places, which changed and left a shard's bits as they were
        self._is_ignored = is_ignored
        self._verified: dict[str, list[str]] = {}
        self._repeats = 0

    def watch(self, frame: FrameType | None) -> "Watch | None":
        """`frame` is the one that asks for shards. None if the script's loop reads nothing from outside."""
        flow = SourceDataFlow()
        with suppress(Exception):  # reading an odd script must not end its training
            for each in _consumers(frame):
                if loop := source.for_statement(each):
                    flow.run_loop(each, loop)
            places = sorted(flow.reaches_loss, key=lambda place: place.label)
            if places := [each for each in places if self._is_watched(each)]:
                inner = [part for each in places for part in library_state.places_in(each)]
                flow.touched = {each.identity: each for each in inner} | flow.touched
                inner = [each for each in inner if self._is_watched(each) and each.label not in self.tested]
                return Watch(self, flow, places, inner)
        return None

    def _is_watched(self, place: VariablePath) -> bool:
        return not any(map(self._is_ignored, _endings(place.label)))

    def compare_ranks(self, channel: ControlChannel, watch: "Watch | None") -> None:
        """All ranks call this together, after `synchronize`."""
        everyone = channel.collect(watch.digests() if watch else {})
        for label in everyone[0]:
            digests = [each[label] for each in everyone if label in each]
            if len(set(digests)) > 1 and self._verified.get(label) != digests:
                self._verified[label] = digests
                self.differing.append(label)

    def explanation(self) -> str:
        """For a verification that `differing` has asked for."""
        return f"{some(self.differing)} reaches the loss and differs by rank. {_REMEDY}"

    def note_repeat(self) -> None:
        self._repeats += bool(self.counters)
        if self._repeats == _SILENT_REPEATS:
            warnings.warn(
                f"Exact repeats one shard in each step, since {some(list(self.counters))} changes in the shards and "
                "may reach the loss. Count between steps, or pass the name in Exact(ignore_buffers=[...])",
                stacklevel=1,
            )


class Watch:
    """One shard loop's."""

    def __init__(
        self, carried: CarriedState, flow: SourceDataFlow, places: list[VariablePath], of_libraries: list[VariablePath]
    ) -> None:
        self._carried, self._flow = carried, flow
        self._of_libraries = [VariableSnapshot(each) for each in of_libraries]
        self._before = [VariableSnapshot(each, carried.of_model) for each in places]
        self._sums: list[list[Any]] = []
        self._rewound: list[tuple[VariablePath, Any]] = []
        self.suspects: list[str] = []
        self.batch: Any = MISSING  # a copy of the first

    def digests(self) -> dict[str, str]:
        return {each.place.label: each.digest() for each in self._before if not _is_of_module(each.place, each.value)}

    def observe(self, batch: Any, row: Any, receive: Receiver | None) -> Receiver:
        """A receiver that notes each gradient on its device. A repeated shard has nobody to hand it on to."""
        if receive:
            with suppress(Exception):
                self.batch = copy.deepcopy(batch)
        self._sums.append(sums := [row])

        def note(index: int, gradient: Tensor) -> None:
            sums.append(gradient.view(_INTEGERS[gradient.element_size()]).sum())
            if receive:
                receive(index, gradient)

        return note

    def find_suspects(self) -> bool:
        """After the rank's shards."""
        carried, changed = self._carried, []
        for each in self._before:
            place, now = each.place, each.place.read()
            if _is_of_module(place, now) or not (place in self._flow.advanced or each.has_changed()):
                continue
            if _is_in_module(place) and type(now) in NUMBERS and place.label not in carried.module_numbers:
                carried.module_numbers.add(place.label)
            else:
                changed.append(each)
        # A counter may take effect only past a threshold. So it is set back to where an idle rank would have it.
        earlier, carried.counters = carried.counters, {}
        for each in changed:
            if type(each.value) in NUMBERS and type(now := each.place.read()) in NUMBERS:
                first, last = earlier.get(each.place.label, (each.value, each.value))
                first = first if last == each.value else each.value
                carried.counters[each.place.label] = first, now
                self._rewound += [(each.place, first)] if first != each.value else []
        if len(carried.counters) < len(changed):  # it may be an index into what cannot be set back
            self._rewound = []
        # A library's own count of calls is common and harmless, so each is tested once.
        of_libraries = [each for each in self._of_libraries if each.has_changed()]
        carried.tested |= {each.place.label for each in of_libraries}
        changed += of_libraries
        self.suspects = list(dict.fromkeys(each.place.label for each in changed))
        return bool(changed) and self.batch is not MISSING

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Around a shard that the script did not ask to repeat: it prints nothing, and its variables are put back."""
        snapshots = [VariableSnapshot(each) for each in self._flow.touched.values()]
        level = logging.root.manager.disable
        try:
            for place, value in self._rewound:
                place.write(value)
            logging.disable(max(level, logging.INFO))
            with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", "replace")):
                yield
        finally:
            logging.disable(level)
            for each in snapshots:
                each.restore()

    def require_same(self, shard: int, step: int) -> None:
        if len({fingerprint(row, torch.stack(sums) if sums else None) for row, *sums in self._sums}) > 1:
            raise ExactError(
                f"{some(self.suspects)} passes from one shard to the next and reaches the loss: shard {shard} of step "
                f"{step} gave a different result when it was repeated. {_REMEDY}"
            )
        self._carried.note_repeat()


def _consumers(frame: FrameType | None) -> Iterator[FrameType]:
    """The script's functions that are taking a shard in a `for` statement: generators, and the one that they serve."""
    while frame:
        code = frame.f_code
        if is_scripts(code, frame.f_globals) and control_flow.is_for(code, frame.f_lasti):
            yield frame
        frame = frame.f_back if code.co_flags & CO_GENERATOR or code.co_name == "__next__" else None


def _endings(label: str) -> list[str]:
    names = label.split(".")
    return [".".join(names[start:]) for start in range(len(names))]


def _is_in_module(place: VariablePath) -> bool:
    return isinstance(place.holder, VariablePath) and issubclass(type(place.holder.value), nn.Module)


def _is_of_module(place: VariablePath, value: Any) -> bool:
    """A module's tensors have their own checks, in `model` and `external_state`."""
    return _is_in_module(place) and issubclass(type(value), Tensor)
