"""Records the training loop: batches, losses, and each step's gradients, settings, weights and generators."""

import atexit
import functools
import multiprocessing.util
import os
import struct
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from xxhash import xxh3_64_intdigest

from instep.probes import steps
from instep.probes.record import facts, reading
from instep.probes.record.leaves import Leaves
from instep.probes.record.reading import Reading
from instep.probes.record.recorder import Recorder, shielded, user_frame
from instep.records import fingerprints as fp
from instep.records.places import Place
from instep.torch_internals import dynamo, observing, patch

_FLOAT, _BITS = struct.Struct("d"), struct.Struct("Q")
_NUMBERS = float, int


class Loop:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.on_step_end: list[Callable[[], None]] = []
        self._leaves = Leaves(recorder)

    def install(self) -> None:
        self._within(observing.LOADER_ITERATOR, "__next__", "data", self._fetch_begins, self._fetch_ends)
        self._within(torch.autograd, "backward", "backward", self._backward_begins, self._backward_ends)
        steps.listen(self._step_begins, self._step_ends)
        self._leaves.install()
        atexit.register(self._exit)
        os.register_at_fork(after_in_child=self._forked)
        # A forked process of multiprocessing leaves through os._exit, and runs only its finalizers.
        multiprocessing.util.register_after_fork(
            self, lambda _: multiprocessing.util.Finalize(None, self._exit, exitpriority=0)
        )
        self._start()

    def _start(self) -> None:
        self._facts: dict[str, str] = {}
        self._gaps: set[str] = set()
        self._sites: dict[tuple[fp.Kind, int], dict[str, tuple[int, int]]] = {}  # a tensor's site and layout
        self._setting_sites: dict[int, dict[object, tuple[int, int, int, int]]] = {}  # how their rows begin
        self._backward_in_step = False
        self._final: weakref.finalize[..., Optimizer] | None = None
        self._final_place: Place | None = None
        self._left: list[tuple[str, Reading]] = []
        if self.recorder.plan.first == 0 and not self.recorder.ended:
            self._begin_recording()

    def _begin_recording(self) -> None:
        self.recorder.moved_generators()
        self.recorder.switch(True)

    def _forked(self) -> None:
        helper = self.recorder.journal.trains or self.recorder.ended or torch.cuda.is_initialized()
        helper = helper or (torch.distributed.is_available() and torch.distributed.is_initialized())
        self.recorder.begin()
        if helper:
            self.recorder.abstain()
        self._start()

    def _within(
        self, owner: Any, name: str, phase: fp.Phase, begins: Callable[..., Any], ends: Callable[..., Any]
    ) -> None:
        original, recorder = getattr(owner, name), self.recorder

        @dynamo.pass_through
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if dynamo.is_tracing() or not recorder.on or (begun := begins(args, kwargs)) is None:
                return original(*args, **kwargs)
            around, recorder.phase = recorder.phase, phase
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                patch.hide_own_frames(error)
                raise
            finally:
                recorder.phase = around
            ends(begun, result)
            return result

        patch.replace(owner, name, wrapper)

    @shielded
    def _fetch_begins(self, args: Any, kwargs: Any) -> dict[str, int] | None:
        return reading.global_states() if self.recorder.watching() and self.recorder.phase != "data" else None

    @shielded
    def _fetch_ends(self, before: dict[str, int], batch: Any) -> None:
        found = Reading(batch)
        if not found.parts and not found.constants:
            found = Reading(getattr(batch, "__dict__", None))
        drew_from = [before.get(name) for name, state in reading.global_states().items() if state != before.get(name)]
        site = self.recorder.site("batch", "batch", user_frame(sys._getframe()), "data")
        # Text beside arrays is mostly file names, which differ from machine to machine.
        found.parts = found.parts or found.constants
        self.recorder.add_reading(site, found, drew_from)

    @shielded
    def _backward_begins(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
        recorder = self.recorder
        if recorder.phase == "backward" or not recorder.watching():
            return None
        recorder.journal.sign_of_training()
        frame = recorder.backward_frame = user_frame(sys._getframe())
        recorder.backward_place = recorder.place_of(frame) if frame else None
        roots = args[0] if args else kwargs.get("tensors")
        self._leaves.before_backward(roots, frame)
        recorder.add_reading(recorder.site("loss", "loss", frame, "forward"), Reading(roots))
        if recorder.plan.depth != "step":
            recorder.journal.flush()  # jobs hang in backward, and are killed there
        return True

    @dynamo.never_compile
    def _backward_ends(self, begun: bool, result: None) -> None:
        self.recorder.backward_frame = None
        self._backward_in_step = True

    @shielded
    def _step_begins(self, optimizer: Optimizer) -> None:
        self._backward_in_step = False
        if self.recorder.on and not reading.is_capturing():
            self._gradients(optimizer)
            self._settings(optimizer, user_frame(sys._getframe()))
            self.recorder.stepping = True
            self.recorder.stock_step = self.recorder.plan.depth == "op" and observing.ends_in_stock_code(optimizer)

    @shielded
    def _step_ends(self, optimizer: Optimizer) -> None:
        recorder, plan = self.recorder, self.recorder.plan
        recorder.stepping = False
        if recorder.stock_step:
            recorder.stock_step = False
            recorder.switch(recorder.on)
        if recorder.ended or torch.utils.data.get_worker_info():
            return
        recorder.journal.sign_of_training()
        if recorder.on:
            self._record_step(optimizer)
        recorder.journal.step += 1
        if recorder.journal.step == plan.first:
            self._begin_recording()
        elif plan.last is not None and recorder.journal.step > plan.last:
            recorder.end()
            if os.environ.get("RANK", "0") == "0":
                print(f"instep: the record is complete with step {plan.last}; the job goes on", file=sys.stderr)

    def _record_step(self, optimizer: Optimizer) -> None:
        recorder, journal = self.recorder, self.recorder.journal
        if reading.is_capturing():
            raise RuntimeError("the optimizer runs in a CUDA graph, whose steps cannot be seen")
        if self._backward_in_step:
            self._gradients(optimizer)
        frame = user_frame(sys._getframe())
        parameters = self._named(optimizer.param_groups)
        self._tensors("weights", parameters, frame)
        if recorder.plan.depth == "op":
            states = ((name, *item) for name, each in parameters for item in optimizer.state.get(each, {}).items())
            self._tensors("state", [(f"{key} of {name}", x) for name, key, x in states if torch.is_tensor(x)], frame)
        for name, state in recorder.moved_generators().items():
            recorder.add(recorder.site("generator", name, frame, "optimizer", False), state)
        self._note_facts()
        journal.flush(ends_step=True)
        recorder.writers.clear()
        recorder.in_transit.clear()
        self._watch_final(optimizer, frame)
        for listener in self.on_step_end:
            listener()

    def _watch_final(self, optimizer: Optimizer, frame: FrameType | None) -> None:
        """Weights may change after the last step. They are read at exit, or before that as the optimizer is freed."""
        if self._final:
            self._final.detach()
        self._final = weakref.finalize(optimizer, self._read_final, optimizer.param_groups)
        self._final.atexit = False
        self._final_place = self.recorder.place_of(frame) if frame else None
        self._left = []

    @shielded
    def _read_final(self, groups: list[dict[str, Any]]) -> None:
        if self.recorder.on and not reading.is_capturing():
            self._left = [(name, Reading(each)) for name, each in self._named(groups)]
            for _, found in self._left:
                found.first = None

    def _named(self, groups: list[dict[str, Any]]) -> list[tuple[str, torch.Tensor]]:
        names = self.recorder.names
        return [
            (names.get(id(parameter)) or f"param_groups[{number}][{index}]", parameter)
            for number, group in enumerate(groups)
            for index, parameter in enumerate(group["params"])
        ]

    def _gradients(self, optimizer: Optimizer) -> None:
        gradients = [(name, each.grad) for name, each in self._named(optimizer.param_groups) if each.grad is not None]
        self._tensors("gradient", gradients, None)

    def _tensors(self, kind: fp.Kind, tensors: list[tuple[str, torch.Tensor]], frame: FrameType | None) -> None:
        recorder = self.recorder
        place = recorder.backward_place if kind == "gradient" else recorder.place_of(frame) if frame else None
        known = self._sites.setdefault((kind, id(place)), {})
        rows, written = recorder.journal.rows, recorder.writers.keys() | recorder.in_transit.keys()
        for name, tensor in tensors:
            # Most of what a step costs to record is in this loop.
            if (ids := known.get(name)) and (quick := reading.quick_digest(tensor, written)):
                rows.append((*ids, 0, 0, 0, quick))
                continue
            found = Reading(tensor)
            parts = found.parts
            if found.unread and kind not in self._gaps:
                self._gaps.add(kind)
                recorder.journal.note(fp.Gap(f"the {kind} of `{name}`, a {type(tensor).__name__}, could not be read"))
            if (ids := known.get(name)) is None:
                site = recorder.site(kind, name, None, "optimizer", place=place)
                ids = known[name] = site, recorder.journal.layout(found.first)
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
                        firm = type(value) is not bool  # a switch such as `foreach` may leave the bits as they are
                        site = recorder.site("setting", name, None, "optimizer", firm, place=place)
                        ids = known[number, key, index] = site, 0, 0, xxh3_64_intdigest(ascii(name).encode())
                    recorder.journal.rows.append((*ids, 0, _BITS.unpack(_FLOAT.pack(value))[0]))

    def _note_facts(self) -> None:
        if (now := facts.gather()) != self._facts:
            self._facts = now
            self.recorder.journal.note(fp.Facts(self.recorder.journal.step, now))

    @shielded
    def _exit(self) -> None:
        if self.recorder.ended or torch.utils.data.get_worker_info():
            return
        if not self._facts:
            self._note_facts()
        error = getattr(sys, "last_value", None)
        if error is None:
            self._leaves.at_exit()
            if self._final and (pending := self._final.detach()):
                self._read_final(pending[0].param_groups)
            for name, found in self._left:
                site = self.recorder.site("final", name, None, "other", not found.unread, place=self._final_place)
                self.recorder.add_reading(site, found)
        self.recorder.end("" if error is None else type(error).__name__)
