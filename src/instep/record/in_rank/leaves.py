"""Records the weights of a job that updates them by hand. With no optimizer to ask, they are found in the graph."""

import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from instep.instrument import hooks
from instep.record import events
from instep.record.in_rank import named_values
from instep.record.in_rank.parameters import Shape
from instep.record.in_rank.reading import Reading, storage_of
from instep.record.in_rank.recorder import Recorder, RecordProbe, observer
from instep.torch_compat import observing


class _Leaf(NamedTuple):
    shape: Shape
    is_parameter: bool  # of a module; another may be an input that requires a gradient
    # A tensor that is kept holds the job's memory, and a weak reference to one breaks swap_tensors.
    storage: weakref.ref[torch.UntypedStorage] | None


class LeafProbe(RecordProbe):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._by_hand = True
        self._last: dict[str, _Leaf] = {}  # of the last backward
        self._freed: dict[str, Reading] = {}  # those that have been read since, as their model was freed

    def install(self) -> None:
        self.keep(hooks.on_optimizer_made(self._optimizer_is_made))

    def _optimizer_is_made(self, optimizer: object) -> None:
        self._by_hand, self._last = False, {}

    def has(self, name: str | None) -> bool:
        return name in self._last

    def before_backward(self, roots: Any, frame: FrameType | None) -> None:
        recorder = self.recorder
        if not self._by_hand or recorder.queue.step:
            return
        self._last, self._freed = {}, {}
        for number, leaf in enumerate(_leaves(roots)):
            known = isinstance(leaf, nn.Parameter) and recorder.registry.name_of(leaf)
            name = known or f"leaf {number}"
            recorder.add_value("leaf", name, frame, "forward", Reading(leaf))
            self._last[name] = _leaf(leaf, bool(known))
        recorder.parameters.will_be_updated_by_hand([leaf.shape for leaf in self._weights().values()])

    def watch_model(self, model: nn.Module, prefix: str) -> None:
        """Its parameters outlive it for a moment. They may also be updated without any backward."""
        if self._by_hand:
            weakref.finalize(model, self._read_living, f"{prefix}.").atexit = False
        if self._by_hand and not self.recorder.backward_place:
            self._last |= {name: _leaf(each, True) for name, each in model.named_parameters(prefix)}

    def at_exit(self) -> set[str]:
        """Record those that are left, and return their names."""
        recorder = self.recorder
        self._read_living("")
        for name in filter(self._freed.__contains__, self._last):
            site = recorder.site("leaf", name, None, "other", place=recorder.backward_place)
            recorder.add_reading(site, self._freed[name])
        return set(self._freed)

    def note_gap(self) -> None:
        """Once nothing more will be read."""
        for name, leaf in self._weights().items():
            if name not in self._freed and leaf.shape in self.recorder.parameters.unread:
                reason = f"`{name}` is trained without an optimizer, and was not seen after its last update"
                self.recorder.queue.note(events.Gap(f"{reason}: save the weights at the end"))
                return

    def _weights(self) -> dict[str, _Leaf]:
        return {name: leaf for name, leaf in self._last.items() if leaf.is_parameter} or self._last

    @observer
    def _read_living(self, prefix: str) -> None:
        for name, leaf in self._last.items() if self.recorder.on and not self.recorder.captures.any() else ():
            if name.startswith(prefix) and leaf.storage and (storage := leaf.storage()) is not None:
                with observing.no_dispatch_hooks():
                    found = Reading(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
                self._freed[name], found.first = found, None


def _leaf(tensor: torch.Tensor, is_parameter: bool) -> _Leaf:
    shape = named_values.shape_of(tensor)
    whole = storage_of(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()
    return _Leaf(shape or (), is_parameter, weakref.ref(tensor.untyped_storage()) if whole else None)


def _leaves(roots: Any) -> Iterator[torch.Tensor]:
    roots = roots if isinstance(roots, list | tuple) else [roots]
    nodes: list[Any] = [getattr(root, "grad_fn", None) for root in roots]
    seen = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if node.name() == "torch::autograd::AccumulateGrad":
                yield node.variable
