"""Records the weights as the run leaves them, since the last update, and any change after it, show in no later step."""

import functools
import weakref
from typing import Any

from torch.optim import Optimizer

from instep.instrument import hooks
from instep.instrument.probe import Handle
from instep.record import events
from instep.record.in_rank import named_values
from instep.record.in_rank.leaves import LeafProbe
from instep.record.in_rank.reading import Reading
from instep.record.in_rank.recorder import Recorder, RecordProbe, observer
from instep.report.places import Place

_Groups = list[dict[str, Any]]


class FinalWeightsProbe(RecordProbe):
    """An optimizer's weights are read at exit, or before that as it is freed."""

    def __init__(self, recorder: Recorder, leaves: LeafProbe) -> None:
        super().__init__(recorder)
        self._leaves = leaves
        self._watched: list[weakref.finalize[..., Optimizer]] = []
        self.start()

    def install(self) -> None:
        self.keep(hooks.on_optimizer_made(self._optimizer_is_made), Handle(self._forget))

    def start(self) -> None:
        self._forget()
        self._place: Place | None = None
        self._left: list[tuple[str, Reading]] = []

    def after_step(self, optimizer: Optimizer, place: Place | None) -> None:
        # Loading a `state_dict` gives an optimizer other groups.
        watched = self._watched[0].peek() if len(self._watched) == 1 else None
        if not (watched and watched[0] is optimizer and watched[2][0] is optimizer.param_groups):
            self._forget()
            self._watch(optimizer)
        self._place, self._left = place, []

    def at_exit(self) -> None:
        recorder, seen = self.recorder, set()
        for pending in filter(None, [each.detach() for each in self._watched]):
            self._read(groups := pending[0].param_groups)
            seen |= {id(each) for group in groups for each in group["params"]}
        place = self._place or recorder.backward_place
        for name, found in self._left:
            # Where the steps were seen, the weights were read after the last one.
            caveat: events.Caveat = "unreadable" if found.unread and not recorder.queue.step else ""
            site = recorder.site("final", name, None, "other", not found.unread, place=place, caveat=caveat)
            recorder.add_reading(site, found)
        self._read_variables(seen, self._leaves.at_exit(), place)
        self._leaves.note_gap()

    @observer
    def _optimizer_is_made(self, optimizer: Optimizer) -> None:
        shapes = (named_values.shape_of(each) for group in optimizer.param_groups for each in group["params"])
        self.recorder.parameters.add_model(shape for shape in shapes if shape is not None)
        if self.recorder.on and not self.recorder.queue.step:  # its steps will not be seen, if they are compiled
            self._watch(optimizer)

    def _watch(self, optimizer: Optimizer) -> None:
        self._watched.append(watch := weakref.finalize(optimizer, self._read, optimizer.param_groups))
        watch.atexit = False

    def _forget(self) -> None:
        while self._watched:
            self._watched.pop().detach()

    @observer
    def _read(self, groups: _Groups) -> None:
        """An optimizer that is freed before any training has been replaced by another."""
        if self.recorder.on and self.recorder.queue.trains and not self.recorder.captures.any():
            for name, each in self.recorder.registry.parameters_of(groups):
                self._left.append((name, found := Reading(each)))
                found.first = None

    def _read_variables(self, seen: set[int], names_read: set[str], place: Place | None) -> None:
        """The script's global modules, and tensors shaped like weights, may have left by a way that is not seen."""
        recorder, parameters = self.recorder, self.recorder.parameters
        site = functools.partial(recorder.site, "variable", frame=None, phase="other", decisive=False, place=place)
        for variable, value in list(recorder.variables.items()) if recorder.on else ():
            for name, tensor, in_module in (
                () if variable.startswith("__") else named_values.in_variable(variable, value, seen)
            ):
                shape = named_values.shape_of(tensor)
                known = recorder.registry.name_of(tensor) if in_module else None
                if shape is None or known in names_read or not (in_module or parameters.match_surely(shape)):
                    continue
                if not (found := Reading(tensor)).unread:
                    recorder.add_reading(site(name, caveat="undecided"), found)
                    if not in_module or self._leaves.has(known):
                        parameters.unread.discard(shape)
