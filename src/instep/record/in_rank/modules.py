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

from instep.instrument import user_code
from instep.record import events as fp
from instep.record.in_rank import nests, reading
from instep.record.in_rank.reading import Reading
from instep.record.in_rank.recorder import Recorder, shielded, user_frame
from instep.torch_compat import autograd, dynamo, patch

_CALL = re.compile(r"(?:self\.)?([\w.]+)\(")
_WRAPPERS = {"DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "OptimizedModule"}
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


class _Known(NamedTuple):
    name: str
    learns: bool  # it has parameters, so it is no metric or transform
    watch: weakref.ref[nn.Module]


class _Call(NamedTuple):
    known: _Known
    outermost: bool
    frame: FrameType | None
    phase: fp.Phase
    inputs: Reading
    generator: int


class Modules:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.on_outermost: list[Callable[[], None]] = []
        self.on_new_model: list[Callable[[nn.Module, str], None]] = []
        self._known: dict[int, _Known] = {}
        self._deep = recorder.plan.depth != "step"
        self._hooked: tuple[object, list[int]] = None, []

    def install(self) -> None:
        original, recorder, deep = nn.Module.__call__, self.recorder, self._deep

        # Global module hooks would be simpler, but they change what torch.compile builds.
        @dynamo.pass_through
        @functools.wraps(original)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if dynamo.is_tracing():
                return original(module, *args, **kwargs)
            around, phase = recorder.module, recorder.phase
            wanted = recorder.on and (deep or phase == "other")
            begun = self._enter(module, args, kwargs) if wanted else None
            try:
                result = original(module, *args, **kwargs)
            except BaseException as error:
                patch.hide_own_frames(error)
                raise
            finally:
                if begun:
                    recorder.module, recorder.phase = around, phase
            if begun:
                self._leave(begun, result)
            return result

        patch.replace(nn.Module, "__call__", call)

    @shielded
    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        recorder = self.recorder
        if not recorder.watching():
            return None
        # On a GPU, recomputation runs on a thread that has no frame of the script.
        frame, outermost = user_frame(sys._getframe()) or recorder.backward_frame, recorder.phase == "other"
        known = self._known.get(id(module)) or self._meet(module, frame, outermost)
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
        return _Call(known, outermost, frame, recorder.phase, inputs, state)

    @shielded
    def _leave(self, call: _Call, result: Any) -> None:
        recorder, name, inputs = self.recorder, call.known.name, call.inputs
        outputs = Reading(result)
        if call.outermost and result is not None and not (outputs.parts or outputs.constants):
            outputs = Reading(getattr(result, "__dict__", None))  # such as a distribution
            outputs.unread |= not (outputs.parts or outputs.constants or isinstance(result, list | tuple | dict))
        first = outputs.first
        node = None if first is None else first.grad_fn
        firm = call.phase != "data" and (call.known.learns or node is not None)
        kind: fp.Kind = "output" if call.outermost else "module"
        caveat: fp.Caveat = "unreadable" if outputs.unread and call.outermost else "unread" if inputs.unread else ""
        site = recorder.site(kind, name, call.frame, call.phase, firm, caveat=caveat)
        drew_from = call.generator if call.generator and reading.torch_state() != call.generator else 0
        constants = inputs.constants and [each for each in inputs.constants if type(each) is not str]  # not paths
        recorder.add(site, outputs.parts, first, inputs.parts, constants, drew_from, outputs)
        if self._deep and first is not None and node is not None:
            # A container's output is mostly its last child's, and is then read once for both.
            if (output := (autograd.node_number(node), first.output_nr)) != self._hooked[0]:
                self._hooked = output, []
                node.register_prehook(functools.partial(self._gradient_arrives, self._hooked[1], first.output_nr))
            self._hooked[1].insert(0, recorder.site("backward", name, call.frame, "backward"))

    @shielded
    def _gradient_arrives(self, sites: list[int], index: int, gradients: tuple[torch.Tensor | None, ...]) -> None:
        if (gradient := gradients[index]) is not None and self.recorder.watching():
            found = Reading(gradient)
            for site in sites:
                self.recorder.add_reading(site, found)

    def _meet(self, root: nn.Module, frame: FrameType | None, outermost: bool) -> _Known:
        """Name a module and all below it as the user would, without the wrappers' prefixes."""
        model = root
        while type(model).__name__ in _WRAPPERS:
            self._remember(model, type(model).__name__)
            model = next(model.children())
        prefix = type(model).__name__
        if type(model).__module__.startswith("torch.nn.") and frame:  # a job may have several called Sequential
            prefix = _name_in_call(frame) or prefix
        for name, module in model.named_modules(prefix=prefix):
            self._remember(module, name)
        for name, tensor in chain(model.named_parameters(prefix), model.named_buffers(prefix)):
            self.recorder.names[id(tensor)] = name
            if outermost:
                # A buffer may be scratch space, or a cache that is filled later.
                site = self.recorder.site("initial", name, frame, "other", isinstance(tensor, nn.Parameter))
                self.recorder.add_reading(site, found := Reading(tensor))
                self.recorder.sharded |= found.sharded
        if outermost:
            shapes = (nests.shape_of(each) for each in model.parameters())
            self.recorder.parameters.add_model(shape for shape in shapes if shape is not None)
            for listener in self.on_new_model:
                listener(model, prefix)
        if root is not model:
            self._remember(root, prefix)
        return self._known[id(root)]

    def _remember(self, module: nn.Module, name: str) -> None:
        key, known = id(module), self._known
        learns = next(module.parameters(), None) is not None
        known[key] = _Known(name, learns, weakref.ref(module, lambda _: known.pop(key, None)))


def _name_in_call(frame: FrameType) -> str | None:
    """`generator` for `self.generator(z)`, if that line is what calls the module."""
    caller = next(each for each in user_code.frames() if not user_code.is_own_file(each.f_code.co_filename))
    place = user_code.place_of(frame)
    call = _CALL.match(place.source, place.columns[0]) if caller is frame and place.columns else None
    return call[1] if call else None
