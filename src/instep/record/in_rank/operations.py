"""Records each operation: its tensors, its constants, the generator that it drew from, and its results."""

import os
import sys
from functools import cache
from types import FrameType
from typing import Any

import torch

from instep.instrument import user_code
from instep.instrument.journal import is_from_signal_handler
from instep.instrument.user_code import user_frame
from instep.library import generator_state
from instep.record import events
from instep.record.in_rank import reading
from instep.record.in_rank.origins import Origins
from instep.record.in_rank.reading import Reading
from instep.record.in_rank.recorder import Recorder, RecordProbe
from instep.torch_compat import autograd, dynamo, modes, observing, patch
from instep.torch_compat.observing import OperatorInfo

_MOST_UNWRITTEN = 1 << 16  # storages that are remembered; nothing tells when one is freed
_MOST_WRITERS = 7  # of parts of one storage, that are remembered beside the last
_OPTIMIZERS = os.path.join(os.path.dirname(torch.__file__), "optim", "")


class OperationProbe(RecordProbe):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._imported = 0
        self._origins = Origins()
        self._unwritten: set[int] = set()  # storages from torch.empty that no operation has filled as a whole

    def install(self) -> None:
        """The kernels stay, but are called only while the recorder is on."""
        observing.install_kernel(self.kernel)

    def catch_up(self) -> None:
        """Take in the operators that the script has defined by its first model call, and those of later imports."""
        if self._imported != len(sys.modules):
            self._imported = len(sys.modules)
            self.install()

    def forget(self) -> None:
        self._origins.forget()
        if len(self._unwritten) > _MOST_UNWRITTEN:
            self._unwritten.clear()

    @dynamo.never_compile
    def kernel(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        observing.set_observing(False)  # the operations that this one is made of are its own affair
        caller = sys._getframe().f_back
        # Merely passing on the rest of an optimizer's operations would double what its step takes.
        rests = self.recorder.stock_step and self._updating() and caller and _OPTIMIZERS in caller.f_code.co_filename
        try:
            operator = observing.describe(name)
            with modes.without_overrides():
                before = self._before(operator, caller, args, kwargs)
                result = operator.call(*args, **kwargs)
                if before:
                    written = args[0] if operator.changes_first else result
                    self._after(operator, caller, written, operator.may_not_block(args, kwargs), *before)
                return result
        except BaseException as error:
            patch.hide_own_frames(error)
            raise
        finally:
            observing.set_observing(self.recorder.on and not rests)

    def _before(
        self, operator: OperatorInfo, caller: FrameType | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Reading, torch.Generator | None, int, int] | None:
        recorder = self.recorder
        try:
            if (caller and _is_left_out(caller.f_code.co_filename)) or not recorder.watching():
                return None
            if operator.collective:
                self._collective(operator, user_frame(caller), args)
                return None
            given = () if operator.allocates else args[operator.first_input :]
            if kwargs:
                given += tuple(value for key, value in kwargs.items() if key not in operator.outs)
            own, state = None, 0
            if operator.random:
                own = next((each for each in given if isinstance(each, torch.Generator)), None)
                state = _generator_state(own)
            return Reading(given, operands=True), own, state, autograd.sequence_number()
        except Exception as error:
            self._fail(error)
            return None

    def _fail(self, error: Exception) -> None:
        """The policy of `shielded`, without its call for each operation."""
        if is_from_signal_handler(error):
            raise error
        self.recorder.fail(error)

    def _collective(self, operator: OperatorInfo, frame: FrameType | None, args: tuple[Any, ...]) -> None:
        recorder = self.recorder
        recorder.add(recorder.site("collective", operator.name, None, "other", False), 0)
        if operator.name.startswith("c10d.") and operator.name != "c10d.send":  # these fill their first argument
            phase = "backward" if autograd.in_backward() else recorder.phase
            site = recorder.site("op", operator.name, frame, phase, False, caveat="received")
            sources = tuple(each for storage in reading.storages_in(args) for each in recorder.writers.get(storage, ()))
            recorder.in_transit.update(dict.fromkeys(reading.storages_in(args[0]), (site, sources)))

    def _after(
        self,
        operator: OperatorInfo,
        caller: FrameType | None,
        result: Any,
        non_blocking: bool,
        inputs: Reading,
        own: torch.Generator | None,
        state: int,
        first_node: int,
    ) -> None:
        recorder = self.recorder
        try:
            if operator.allocates:
                recorder.writers.pop(storage := reading.storage_of(result), None)
                recorder.in_transit.pop(storage, None)
                self._unwritten.add(storage)
                return
            # An import returns its operand, which may be a whole data set on disk.
            outputs = inputs if operator.name == observing.IMPORTS else _read_result(result, inputs, non_blocking)
            drew_from = state if state and _generator_state(own) != state else 0
            unwritten = operator.name != observing.IMPORTS and not self._unwritten.isdisjoint(inputs.storages)
            caveat: events.Caveat = "unwritten" if unwritten else "unread" if inputs.unread else ""
            made = range(first_node, autograd.sequence_number())
            site = self._site(operator, user_frame(caller), bool(made), caveat, own is not None)
            if made:
                self._origins.add(made, outputs.first, site)
            read = None if outputs is inputs else inputs
            values = outputs.parts + outputs.constants if outputs.constants and outputs is not inputs else outputs.parts
            position = recorder.add(site, values, outputs.first, inputs.parts, inputs.constants, drew_from, read)
            self._written(operator, outputs, position)
        except Exception as error:
            self._fail(error)

    def _written(self, operator: OperatorInfo, outputs: Reading, position: int) -> None:
        writers = self.recorder.writers
        in_part = operator.mutates and (
            operator.fills_part or outputs.first is None or observing.is_part(outputs.first)
        )
        for storage in outputs.storages:
            self.recorder.in_transit.pop(storage, None)
            if in_part:
                writers[storage] = (*writers.get(storage, ())[-_MOST_WRITERS:], position)
            else:
                writers[storage] = (position,)
                self._unwritten.discard(storage)

    def _updating(self) -> bool:
        """A closure runs within the optimizer's step too, but with gradients enabled."""
        return self.recorder.stepping and self.recorder.phase == "other" and not torch.is_grad_enabled()

    def _site(
        self, operator: OperatorInfo, frame: FrameType | None, in_graph: bool, caveat: events.Caveat, own: bool
    ) -> int:
        recorder, name = self.recorder, events.IMPORT if operator.name == observing.IMPORTS else operator.name
        defined = not operator.fills_part and caveat != "unwritten"
        if (node := observing.running_node()) is None:
            phase: events.Phase = "optimizer" if self._updating() else recorder.phase
            return recorder.site("op", name, frame, phase, defined and in_graph, recorder.module, "", None, caveat, own)
        # Backward has no line of its own, unless it is in a hook or a custom function, so it takes its forward's.
        origin = self._origins.site_of(node)
        forward = None if origin is None else recorder.queue.sites[origin]
        place, module = (forward.place, forward.module) if forward else (recorder.backward_place, "")
        frame = None if frame is recorder.backward_frame else frame
        return recorder.site("op", name, frame, "backward", defined, module, node.name(), place, caveat, own)


@cache
def _is_left_out(file: str) -> bool:
    """A stock optimizer is one operation, whose gradients, settings, state and weights are recorded by name."""
    return user_code.is_own_file(file) or file.startswith(_OPTIMIZERS)


def _read_result(result: Any, inputs: Reading, non_blocking: bool) -> Reading:
    """A non-blocking copy from a device is still in flight, so the host's memory holds anything."""
    if non_blocking and any(type(part) is reading.OnDevice for part in inputs.parts):
        copies = result if isinstance(result, list | tuple) else [result]
        if any(each.is_cpu for each in copies):
            found = Reading.of_nothing()
            found.storages = reading.storages_in(result)
            return found
    return Reading(result)


def _generator_state(own: torch.Generator | None) -> int:
    return reading.torch_state() if own is None else generator_state.digest(own)
