"""State in the script's variables that passes from one shard to the next, or differs by rank, and changes the loss.

The source of the loop over shards, and of the functions that it calls, says which places may reach the loss. Only if
one of those changes while shards run, differs between ranks or cannot be read is a shard repeated, and only if its bits
then differ is the script refused.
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

from torch import Tensor, nn

from instep.exact.control_channel import ControlChannel
from instep.exact.errors import ExactError, some
from instep.exact.script import source
from instep.exact.script.data_flow import SourceDataFlow, scope_of
from instep.exact.script.places import MISSING, VariablePath
from instep.exact.script.snapshot import NUMBERS, VariableSnapshot
from instep.library import control_flow
from instep.library.fingerprint import fingerprint
from instep.library.generators import is_scripts
from instep.torch_compat.digest import Batch, digest

Receiver = Callable[[int, Tensor], None]

_SILENT_REPEATS = 16  # for a counter, before the script is told what they cost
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
        self.tested: set[str] = set()  # what cannot be read, and has left a repeated shard's bits as they were
        self._is_ignored = is_ignored
        self._verified: dict[str, list[str]] = {}
        self._repeats = 0

    def watch(self, frame: FrameType | None) -> "Watch | None":
        """`frame` is the one that asks for shards. None if the script's loop reads nothing from outside."""
        flow = SourceDataFlow(into_libraries=True)
        with suppress(Exception):  # reading an odd script must not end its training
            unreadable = []
            for each in _consumers(frame):
                if loop := source.for_statement(each):
                    flow.run_loop(each, loop)
                elif not source.exists(each.f_code.co_filename, each.f_globals):
                    unreadable.append(f"a variable in {each.f_code.co_filename}")
                    flow.touched |= {place.identity: place for place in _variables(each)}
            places = sorted(filter(self._is_watched, flow.reaches_loss), key=lambda place: place.label)
            unreadable += [each.label for each in places if each in flow.unreadable]
            unreadable = [each for each in unreadable if each not in self.tested and not self._is_ignored(each)]
            if places or unreadable:
                return Watch(self, flow, places, unreadable)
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
        self, carried: CarriedState, flow: SourceDataFlow, places: list[VariablePath], unreadable: list[str]
    ) -> None:
        self._carried, self._flow = carried, flow
        self._unreadable = unreadable
        self._before = [VariableSnapshot(each, carried.of_model) for each in places]
        self._seen: list[tuple[Any, list[int | Tensor]]] = []  # a shard's row, and the digests of its gradients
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
        self._seen.append((row, digests := []))

        def note(index: int, gradient: Tensor) -> None:
            digests.append(digest(gradient))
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
        carried.tested.update(self._unreadable)
        self.suspects = list(dict.fromkeys([*(each.place.label for each in changed), *self._unreadable]))
        return bool(self.suspects) and self.batch is not MISSING

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Around a shard that the script did not ask to repeat: it prints nothing, and its variables are put back."""
        flow = self._flow
        # Of a library only numbers and what reaches the loss are put back, since its threads may be using the rest.
        snapshots = [
            VariableSnapshot(each)
            for key, each in flow.touched.items()
            if key not in flow.of_libraries or each in flow.reaches_loss or type(each.value) in NUMBERS
        ]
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
        if len({fingerprint(row, Batch(digests).values()) for row, digests in self._seen}) > 1:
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


def _variables(frame: FrameType) -> list[VariablePath]:
    holders = dict.fromkeys(frame.f_globals, frame.f_globals) | scope_of(frame).holders
    return [VariablePath(holder, name, name) for name, holder in holders.items() if not name.startswith("__")]


def _endings(label: str) -> list[str]:
    names = label.split(".")
    return [".".join(names[start:]) for start in range(len(names))]


def _is_in_module(place: VariablePath) -> bool:
    return isinstance(place.holder, VariablePath) and issubclass(type(place.holder.value), nn.Module)


def _is_of_module(place: VariablePath, value: Any) -> bool:
    """A module's tensors have their own checks, in `model` and `external_state`."""
    return _is_in_module(place) and issubclass(type(value), Tensor)
