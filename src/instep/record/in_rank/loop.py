"""Records the training loop: losses, and each step's gradients, settings, weights and generators."""

import atexit
import functools
import multiprocessing.util
import os
import struct
import sys
from collections.abc import Callable, Mapping
from types import FrameType

import torch
from torch.optim import Optimizer
from xxhash import xxh3_64_intdigest

from instep.instrument import hooks, steps
from instep.instrument.probe import Handle
from instep.instrument.user_code import user_frame
from instep.record import events
from instep.record.in_rank import facts, reading
from instep.record.in_rank.batches import BatchProbe
from instep.record.in_rank.final import FinalWeightsProbe
from instep.record.in_rank.leaves import LeafProbe
from instep.record.in_rank.reading import Reading
from instep.record.in_rank.recorder import Recorder, RecordProbe, observer
from instep.torch_compat import observing

_FLOAT, _BITS = struct.Struct("d"), struct.Struct("Q")
_NUMBERS = float, int


class TrainingLoopProbe(RecordProbe):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.on_step_end: list[Callable[[], None]] = []
        self.on_exit: list[Callable[[], None]] = []
        self.leaves = LeafProbe(recorder)
        self._final = FinalWeightsProbe(recorder, self.leaves)

    def install(self) -> None:
        for probe in (BatchProbe(self.recorder), self.leaves, self._final, self.recorder.captures):
            self.keep(probe)
            probe.install()
        self.keep(hooks.on_backward(self._backward_begins), steps.listen(self._step_begins, self._step_ends))
        self.keep(Handle(self.recorder.abstain))  # the hooks below cannot be taken back, and then do nothing
        atexit.register(self._exit)
        os.register_at_fork(after_in_child=self._forked)
        # A forked process of multiprocessing leaves through os._exit, and runs only its finalizers.
        multiprocessing.util.register_after_fork(
            self, lambda _: multiprocessing.util.Finalize(None, self._exit, exitpriority=0)
        )
        self._start()

    def _start(self) -> None:
        self._facts: Mapping[str, str] = {}
        self._gaps: set[str] = set()
        self._sites: dict[tuple[events.Kind, int], dict[str, tuple[int, int]]] = {}  # a tensor's site and layout
        self._setting_sites: dict[int, dict[object, tuple[int, int, int, int]]] = {}  # how their rows begin
        self._backward_in_step = False
        self._final.start()
        if self.recorder.plan.first == 0 and not self.recorder.ended:
            self._begin_recording()

    def _begin_recording(self) -> None:
        self.recorder.moved_generators()
        self.recorder.switch(True)

    def _forked(self) -> None:
        helper = self.recorder.queue.trains or self.recorder.ended or torch.cuda.is_initialized()
        helper = helper or (torch.distributed.is_available() and torch.distributed.is_initialized())
        self.recorder.begin()
        if helper:
            self.recorder.abstain()
        self._start()

    @observer
    def _backward_begins(self, call: hooks.BackwardCall) -> hooks.After | None:
        recorder = self.recorder
        if not recorder.on or recorder.phase == "backward" or not recorder.watching():
            return None
        frame = recorder.backward_frame = user_frame(sys._getframe())
        recorder.sign_of_training(frame)
        recorder.backward_place = recorder.place_of(frame) if frame else None
        self.leaves.before_backward(call.roots, frame)
        recorder.add_value("loss", "loss", frame, "forward", Reading(call.roots))
        if recorder.plan.depth != "step":
            recorder.queue.flush()  # jobs hang in backward, and are killed there
        outer, recorder.phase = recorder.phase, "backward"
        return functools.partial(self._backward_ends, outer)

    def _backward_ends(self, outer: events.Phase, result: object) -> None:
        self.recorder.phase, self.recorder.backward_frame = outer, None
        self._backward_in_step |= result is not hooks.RAISED

    @observer
    def _step_begins(self, optimizer: Optimizer) -> None:
        self._backward_in_step = False
        if self.recorder.on and not self.recorder.captures.any():
            self._gradients(optimizer)
            self._settings(optimizer, user_frame(steps.caller))
            self.recorder.stepping = True
            self.recorder.stock_step = self.recorder.plan.depth == "op" and observing.ends_in_stock_code(optimizer)

    @observer
    def _step_ends(self, optimizer: Optimizer) -> None:
        recorder, plan = self.recorder, self.recorder.plan
        recorder.stepping = False
        if recorder.stock_step:
            recorder.stock_step = False
            recorder.switch(recorder.on)
        if recorder.ended or torch.utils.data.get_worker_info():
            return
        recorder.queue.sign_of_training()
        if recorder.captures.any():
            raise RuntimeError("the optimizer runs in a CUDA graph, whose steps cannot be seen")
        if recorder.on:
            self._record_step(optimizer)
        recorder.queue.step += 1
        if recorder.queue.step == plan.first:
            self._begin_recording()
        elif plan.last is not None and recorder.queue.step > plan.last:
            recorder.end()
            if os.environ.get("RANK", "0") == "0":
                print(f"instep: the record is complete with step {plan.last}; the job goes on", file=sys.stderr)

    def _record_step(self, optimizer: Optimizer) -> None:
        recorder, queue = self.recorder, self.recorder.queue
        if self._backward_in_step:
            self._gradients(optimizer)
        frame = user_frame(steps.caller)
        parameters = recorder.registry.parameters_of(optimizer.param_groups)
        self._tensors("weights", parameters, frame)
        if recorder.plan.depth == "op":
            states = ((name, *item) for name, each in parameters for item in optimizer.state.get(each, {}).items())
            self._tensors("state", [(f"{key} of {name}", x) for name, key, x in states if torch.is_tensor(x)], frame)
        for name, state in recorder.moved_generators().items():
            recorder.add(recorder.site("generator", name, frame, "optimizer", False), state)
        self._note_facts()
        queue.flush(ends_step=True)
        recorder.writers.clear()
        recorder.in_transit.clear()
        self._final.after_step(optimizer, recorder.place_of(frame) if frame else None)
        for listener in self.on_step_end:
            listener()

    def _gradients(self, optimizer: Optimizer) -> None:
        parameters = self.recorder.registry.parameters_of(optimizer.param_groups)
        gradients = [(name, gradient) for name, each in parameters if (gradient := each.grad) is not None]
        self._tensors("gradient", gradients, None)

    def _tensors(self, kind: events.Kind, tensors: list[tuple[str, torch.Tensor]], frame: FrameType | None) -> None:
        recorder = self.recorder
        place = recorder.backward_place if kind == "gradient" else recorder.place_of(frame) if frame else None
        known = self._sites.setdefault((kind, id(place)), {})
        rows, written = recorder.queue.rows, recorder.writers.keys() | recorder.in_transit.keys()
        for name, tensor in tensors:
            # Most of what a step costs to record is in this loop.
            if (ids := known.get(name)) and (quick := reading.quick_digest(tensor, written)):
                rows.append((ids[0], ids[1], 0, 0, 0, quick))
                continue
            found = Reading(tensor)
            parts = found.parts
            if found.unread and kind not in self._gaps:
                self._gaps.add(kind)
                recorder.queue.note(events.Gap(f"the {kind} of `{name}`, a {type(tensor).__name__}, could not be read"))
            if (ids := known.get(name)) is None:
                site = recorder.site(kind, name, None, "optimizer", place=place)
                ids = known[name] = site, recorder.queue.layout(found.first)
            value = parts[0] if len(parts) == 2 and type(parts[0]) is int else parts
            recorder.add(ids[0], value, found.first, read=found)

    def _settings(self, optimizer: Optimizer, frame: FrameType | None) -> None:
        """The number itself is the fingerprint, so that a report can show it."""
        recorder = self.recorder
        place = recorder.place_of(frame) if frame else None
        known = self._setting_sites.setdefault(id(place), {})
        for number, group in enumerate(optimizer.param_groups):
            for key, setting in group.items():
                for index, value in enumerate(setting) if type(setting) is tuple else [(None, setting)]:
                    if not isinstance(value, _NUMBERS):
                        continue
                    if (ids := known.get((number, key, index))) is None:
                        name = f"param_groups[{number}][{key!r}]" + ("" if index is None else f"[{index}]")
                        decisive = type(value) is not bool  # a switch such as `foreach` may leave the bits as they are
                        site = recorder.site("setting", name, None, "optimizer", decisive, place=place)
                        ids = known[number, key, index] = site, 0, 0, xxh3_64_intdigest(ascii(name).encode())
                    recorder.queue.rows.append((*ids, 0, _BITS.unpack(_FLOAT.pack(value))[0]))

    def _note_facts(self) -> None:
        now = {**facts.gather(), events.SHARDED: "True"} if self.recorder.sharded else facts.gather()
        if now is not self._facts and now != self._facts:
            self._facts = now
            self.recorder.queue.note(events.Facts(self.recorder.queue.step, dict(now)))

    @observer
    def _exit(self) -> None:
        if self.recorder.ended or torch.utils.data.get_worker_info():
            return
        if not self._facts:
            self._note_facts()
        error = getattr(sys, "last_value", None)
        if error is None:
            self._final.at_exit()
            for listener in self.on_exit:
                listener()
        self.recorder.end("" if error is None else type(error).__name__)
