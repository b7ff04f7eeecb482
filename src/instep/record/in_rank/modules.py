"""Records calls of modules: the outermost at any depth, and the others, with their gradients, from depth `module`."""

import functools
import re
import sys
import weakref
from collections.abc import Callable
from itertools import chain
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from instep.instrument import hooks, models, user_code
from instep.instrument.user_code import user_frame
from instep.record import events
from instep.record.in_rank import named_values, reading
from instep.record.in_rank.reading import Reading
from instep.record.in_rank.recorder import Recorder, RecordProbe, observer
from instep.torch_compat import autograd

_CALL = re.compile(r"(?:self\.)?([\w.]+)\(")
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


class _KnownModule(NamedTuple):
    name: str
    learns: bool  # it has parameters, so it is no metric or transform
    watch: weakref.ref[nn.Module]


class _ModuleCall(NamedTuple):
    known: _KnownModule
    outermost: bool
    frame: FrameType | None
    phase: events.Phase
    inputs: Reading
    generator: int
    outer: tuple[str, events.Phase]  # the recorder's module and phase before the call


class ModuleProbe(RecordProbe):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.on_outermost: list[Callable[[], None]] = []
        self.on_new_model: list[Callable[[nn.Module, str], None]] = []
        self._known: dict[int, _KnownModule] = {}
        self._deep = recorder.plan.depth != "step"
        self._hooked: tuple[object, list[int]] = None, []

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
        if not recorder.watching():
            return None
        outer = recorder.module, recorder.phase
        # On a GPU, recomputation runs on a thread that has no frame of the script.
        frame, outermost = user_frame(sys._getframe()) or recorder.backward_frame, recorder.phase == "other"
        known = self._known.get(id(module)) or self._add_model(module, frame, outermost)
        if outermost:
            recorder.phase = "forward" if torch.is_grad_enabled() else "evaluation"
            for listener in self.on_outermost:
                listener()
            if known.learns:
                recorder.sign_of_training(frame)
        recorder.module = known.name
        inputs = Reading((args, kwargs) if kwargs else args)
        if outermost:
            recorder.add_reading(recorder.site("input", known.name, frame, recorder.phase, known.learns), inputs)
        idle = type(module) in _NEVER_DRAW or (type(module) is nn.Dropout and not (module.training and module.p))
        state = 0 if idle else reading.torch_state()
        return _ModuleCall(known, outermost, frame, recorder.phase, inputs, state, outer)

    @observer
    def _leave(self, call: _ModuleCall, result: Any) -> None:
        recorder, name, inputs = self.recorder, call.known.name, call.inputs
        recorder.module, recorder.phase = call.outer
        if result is hooks.RAISED:
            return
        outputs = Reading(result)
        if call.outermost and result is not None and not (outputs.parts or outputs.constants):
            outputs = Reading(getattr(result, "__dict__", None))  # such as a distribution
            outputs.unread |= not (outputs.parts or outputs.constants or isinstance(result, list | tuple | dict))
        first = outputs.first
        node = None if first is None else first.grad_fn
        decisive = call.phase != "data" and (call.known.learns or node is not None)
        kind: events.Kind = "output" if call.outermost else "module"
        caveat: events.Caveat = "unreadable" if outputs.unread and call.outermost else "unread" if inputs.unread else ""
        site = recorder.site(kind, name, call.frame, call.phase, decisive, caveat=caveat)
        drew_from = call.generator if call.generator and reading.torch_state() != call.generator else 0
        constants = inputs.constants and [each for each in inputs.constants if type(each) is not str]  # not paths
        recorder.add(site, outputs.parts, first, inputs.parts, constants, drew_from, outputs)
        if self._deep and first is not None and node is not None:
            # A container's output is mostly its last child's, and is then read once for both.
            if (output := (autograd.node_number(node), first.output_nr)) != self._hooked[0]:
                self._hooked = output, []
                node.register_prehook(functools.partial(self._gradient_arrives, self._hooked[1], first.output_nr))
            self._hooked[1].insert(0, recorder.site("backward", name, call.frame, "backward"))

    @observer
    def _gradient_arrives(self, sites: list[int], index: int, gradients: tuple[torch.Tensor | None, ...]) -> None:
        if (gradient := gradients[index]) is not None and self.recorder.watching():
            found = Reading(gradient)
            for site in sites:
                self.recorder.add_reading(site, found)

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
        known[key] = _KnownModule(name, learns, weakref.ref(module, lambda _: known.pop(key, None)))


def _name_in_call(frame: FrameType) -> str | None:
    """`generator` for `self.generator(z)`, if that line is what calls the module."""
    caller = user_code.calling_frame()
    place = user_code.place_of(frame)
    call = _CALL.match(place.source, place.columns[0]) if caller is frame and place.columns else None
    return call[1] if call else None
