"""Records each operation: its tensors, its constants, the generator that it drew from, and its results."""

import sys
from functools import cache
from types import FrameType
from typing import Any

import torch

from instep.probes import usercode
from instep.probes.record import reading
from instep.probes.record.recorder import Recorder, user_frame
from instep.records import fingerprints as fp
from instep.torch_internals import autograd, dynamo, observing, patch
from instep.torch_internals.observing import Operator

_MOST_NODES = 1 << 20
_is_own_file = cache(usercode.is_own_file)


class Operations:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._operators: dict[int, tuple[Operator, Any]] = {}  # by the id of an overload, which is kept alive
        self._origins: dict[int, int] = {}  # the site that made an autograd node, by the node's sequence number

    def install(self) -> None:
        observing.install_kernel(self.kernel)

    def forget_nodes(self) -> None:
        if len(self._origins) > _MOST_NODES >> 4:
            self._origins.clear()

    @dynamo.never_compile
    def kernel(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        observing.set_observing(False)  # the operations that this one is made of are its own affair
        try:
            if (known := self._operators.get(id(op))) is None:
                known = self._operators[id(op)] = observing.describe(op), op
            operator, caller = known[0], sys._getframe().f_back
            with observing.no_torch_function():
                if not self._wanted(caller):
                    return operator.call(*args, **kwargs)
                before = self._before(operator, args, kwargs)
                result = operator.call(*args, **kwargs)
                if before:
                    self._after(operator, caller, args, kwargs, result, *before)
                return result
        except BaseException as error:
            patch.hide_own_frames(error)
            raise
        finally:
            observing.set_observing(self.recorder.on)

    def _wanted(self, caller: FrameType | None) -> bool:
        return self.recorder.watching() and not (caller and _is_own_file(caller.f_code.co_filename))

    def _before(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        inputs: list[Any] = []
        constants: list[Any] = []
        try:
            if not operator.collective:  # its buffers are written later, by another thread or stream
                given = args[operator.first_input :]
                if kwargs:
                    given += tuple(value for key, value in kwargs.items() if key not in operator.outs)
                with observing.no_dispatch_hooks():
                    reading.read_nest(given, inputs, constants)
            state = _generator_state(args, kwargs) if operator.random else 0
        except Exception as error:
            self.recorder.fail(error)
            return None
        return inputs, constants, state, autograd.sequence_number()

    def _after(
        self,
        operator: Operator,
        caller: FrameType | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        inputs: list[Any],
        constants: list[Any],
        state: int,
        first_node: int,
    ) -> None:
        recorder = self.recorder
        outputs: list[Any] = []
        try:
            with observing.no_dispatch_hooks():
                if operator.collective:
                    return recorder.add(recorder.site("collective", operator.name, None, "other", False), 0)
                first = reading.read_nest(args[0] if operator.changes_first else result, outputs, outputs)
                drew_from = state if state and _generator_state(args, kwargs) != state else 0
                made = range(first_node, autograd.sequence_number())
                site = self._site(operator, user_frame(caller), bool(made))
                if len(self._origins) < _MOST_NODES:
                    for node in made:
                        self._origins[node] = site
                recorder.add(site, outputs, first, inputs, constants, drew_from)
        except Exception as error:
            recorder.fail(error)

    def _site(self, operator: Operator, frame: FrameType | None, in_graph: bool) -> int:
        recorder = self.recorder
        phase: fp.Phase = "optimizer" if recorder.stepping and recorder.phase == "other" else recorder.phase
        firm = (in_graph or phase not in ("other", "data")) and not operator.fills_part
        if (node := observing.running_node()) is None:
            return recorder.site("op", operator.name, frame, phase, firm, recorder.module)
        # Backward has no line of its own, unless it is in a hook or a custom function, so it takes its forward's.
        origin = self._origins.get(autograd.node_number(node))
        forward = None if origin is None else recorder.journal.sites[origin]
        place = forward.place if forward else recorder.backward_place
        frame = None if frame is recorder.backward_frame else frame
        module = forward.module if forward else ""
        return recorder.site(
            "op", operator.name, frame, "backward", not operator.fills_part, module, node.name(), place
        )


def _generator_state(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    own = next((each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)), None)
    return reading.torch_state() if own is None else reading.state_of(own)
