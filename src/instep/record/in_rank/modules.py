"""Records calls of modules: the outermost at any depth, and the others, with their gradients, from depth `module`."""

import functools
import re
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from types import FrameType
from typing import Any

import torch
from torch import nn

from instep.instrument import hooks, models, user_code
from instep.instrument.user_code import user_frame
from instep.record import events
from instep.record.in_rank import named_values, reading
from instep.record.in_rank.reading import Reading
from instep.record.in_rank.recorder import Recorder, RecordProbe, observer
from instep.report.places import Place
from instep.torch_compat import autograd, modules, observing

_CALL = re.compile(r"(?:self\.)?([\w.]+)\(")
_OWN_FRAMES = 3  # at least this many of instep's lie below a listener, and each would take time to look at
# Reading the generator around one of these would cost more than all else that is done for it.
_NEVER_DRAW = {
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Embedding,
    nn.LayerNorm,
    nn.RMSNorm,
    nn.BatchNorm2d,
    nn.ReLU,
    nn.GELU,
}


@dataclass(slots=True)
class _KnownModule:
    name: str
    learns: bool  # it has parameters, so it is no metric or transform
    is_stock: bool
    watch: weakref.ref[nn.Module]


@dataclass(slots=True)
class _ModuleCall:
    known: _KnownModule
    outermost: bool
    stock_parent: "_ModuleCall | None"
    frame: FrameType | None
    place: Place | None
    phase: events.Phase
    inputs: Reading
    generator: int
    outer: tuple[str, events.Phase]  # the recorder's module and phase before the call


class _StockCode(threading.local):
    """The module that is running on this thread, if it is stock, and what was read just before it got control.

    Stock code has the same frame of the user's throughout, starts no capture, and writes to a tensor only in
    ways that raise its version. So a tensor that it passes on unchanged need not be read again. Other code may write
    through `.data` or with a kernel of its own.
    """

    running: tuple[_ModuleCall, Reading | None, int] | None = None  # the call, a reading and its tensor's version

    def resume(self, call: _ModuleCall, latest: Reading) -> None:
        first = latest.first
        if first is None or first.is_inference():  # such a tensor has no version
            self.running = call, None, 0
        else:
            self.running = call, latest, observing.version_of(first)

    def interrupt(self) -> tuple[_ModuleCall | None, Reading | None]:
        """The call that was running, and the reading if it still holds."""
        if not (running := self.running):
            return None, None
        self.running = None
        call, latest, version = running
        return call, latest if latest and observing.version_of(latest.first) == version else None  # type: ignore[arg-type]


class ModuleProbe(RecordProbe):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.on_outermost: list[Callable[[], None]] = []
        self.on_new_model: list[Callable[[nn.Module, str], None]] = []
        self._known: dict[int, _KnownModule] = {}
        self._deep = recorder.plan.depth != "step"
        self._hooked: tuple[object, list[int]] = None, []
        self._stock = _StockCode()

    def install(self) -> None:
        self.keep(hooks.on_module_call(self._on_call))

    def _on_call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> hooks.After | None:
        recorder = self.recorder
        if (self._deep or recorder.phase == "other") and recorder.on and (call := self._enter(module, args, kwargs)):
            return functools.partial(self._leave, call)
        return None

    @observer
    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _ModuleCall | None:
        recorder = self.recorder
        outer, outermost = (recorder.module, recorder.phase), recorder.phase == "other"
        parent, unchanged = self._stock.interrupt()
        if parent and not observing.compile_context():
            frame, place = parent.frame, parent.place
        elif recorder.watching():
            # On a GPU, recomputation runs on a thread that has no frame of the script.
            frame = user_frame(sys._getframe(_OWN_FRAMES)) or recorder.backward_frame
            place = recorder.place_of(frame) if frame else None
        else:
            return None
        known = self._known.get(id(module)) or self._add_model(module, frame, outermost)
        if outermost:
            recorder.phase = "forward" if torch.is_grad_enabled() else "evaluation"
            for listener in self.on_outermost:
                listener()
            if known.learns:
                recorder.sign_of_training(frame)
        recorder.module = known.name
        inputs = Reading((args, kwargs) if kwargs else args, False, unchanged)
        if outermost:
            recorder.add_reading(recorder.site("input", known.name, frame, recorder.phase, known.learns), inputs)
        idle = type(module) in _NEVER_DRAW or (type(module) is nn.Dropout and not (module.training and module.p))
        state = 0 if idle else reading.torch_state()
        call = _ModuleCall(known, outermost, parent, frame, place, recorder.phase, inputs, state, outer)
        if self._deep and known.is_stock and modules.runs_only_its_forward(module):
            self._stock.resume(call, inputs)
        return call

    @observer
    def _leave(self, call: _ModuleCall, result: Any) -> None:
        recorder, name, inputs = self.recorder, call.known.name, call.inputs
        recorder.module, recorder.phase = call.outer
        unchanged = self._stock.interrupt()[1]
        if result is hooks.RAISED:
            return
        outputs = Reading(result, False, unchanged)
        if call.outermost and result is not None and not (outputs.parts or outputs.constants):
            outputs = Reading(getattr(result, "__dict__", None))  # such as a distribution
            outputs.unread |= not (outputs.parts or outputs.constants or isinstance(result, list | tuple | dict))
        first = outputs.first
        node = None if first is None else first.grad_fn
        decisive = call.phase != "data" and (call.known.learns or node is not None)
        kind: events.Kind = "output" if call.outermost else "module"
        caveat: events.Caveat = "unreadable" if outputs.unread and call.outermost else "unread" if inputs.unread else ""
        site = recorder.site(kind, name, None, call.phase, decisive, "", "", call.place, caveat)
        drew_from = call.generator if call.generator and reading.torch_state() != call.generator else 0
        constants = inputs.constants and [each for each in inputs.constants if type(each) is not str]  # not paths
        recorder.add(site, outputs.parts, first, inputs.parts, constants, drew_from, outputs)
        if self._deep and first is not None and node is not None:
            # A container's output is mostly its last child's, and is then read once for both.
            if (output := (autograd.node_number(node), first.output_nr)) != self._hooked[0]:
                self._hooked = output, []
                node.register_prehook(functools.partial(self._gradient_arrives, self._hooked[1], output[1]))
            self._hooked[1].insert(0, recorder.site("backward", name, None, "backward", True, "", "", call.place))
        if call.stock_parent:
            self._stock.resume(call.stock_parent, outputs)

    @observer
    def _gradient_arrives(self, sites: list[int], index: int, gradients: tuple[torch.Tensor | None, ...]) -> None:
        if (gradient := gradients[index]) is not None and self.recorder.watching():
            found = Reading(gradient)
            for site in sites:
                self.recorder.add(site, found.parts, found.first, 0, 0, 0, found)

    def _add_model(self, root: nn.Module, frame: FrameType | None, outermost: bool) -> _KnownModule:
        """Name a module and all below it as the user would, without the wrappers' prefixes."""
        model, registry = models.unwrapped(root), self.recorder.registry
        prefix = type(model).__name__
        if type(model).__module__.startswith("torch.nn.") and frame:  # a job may have several called Sequential
            prefix = _name_in_call(frame) or prefix
        registry.add_model(model, prefix)
        for module in root.modules():
            self._remember(module, registry.name_of(models.unwrapped(module)) or type(module).__name__)
        if outermost:
            for name, tensor in chain(model.named_parameters(prefix), model.named_buffers(prefix)):
                # A buffer may be scratch space, or a cache that is filled later.
                name, decisive = registry.name_of(tensor) or name, isinstance(tensor, nn.Parameter)
                self.recorder.add_reading(
                    self.recorder.site("initial", name, frame, "other", decisive), found := Reading(tensor)
                )
                self.recorder.sharded |= found.sharded
            shapes = (named_values.shape_of(each) for each in model.parameters())
            self.recorder.parameters.add_model(shape for shape in shapes if shape is not None)
            for listener in self.on_new_model:
                listener(model, prefix)
        return self._known[id(root)]

    def _remember(self, module: nn.Module, name: str) -> None:
        key, known = id(module), self._known
        learns = next(module.parameters(), None) is not None
        known[key] = _KnownModule(
            name, learns, modules.is_stock(module), weakref.ref(module, lambda _: known.pop(key, None))
        )


def _name_in_call(frame: FrameType) -> str | None:
    """`generator` for `self.generator(z)`, if that line is what calls the module."""
    caller = user_code.calling_frame()
    place = user_code.place_of(frame)
    call = _CALL.match(place.source, place.columns[0]) if caller is frame and place.columns else None
    return call[1] if call else None
