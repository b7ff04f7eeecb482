"""Records the weights of a job that updates them by hand. With no optimizer to ask, they are found in the graph."""

import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from instep.probes.record.reading import Reading, storage_of
from instep.probes.record.recorder import Recorder
from instep.records.places import Place
from instep.torch_internals import observing, patch


class Leaves:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._by_hand = True
        # A tensor that is kept holds the job's memory, and a weak reference to one breaks swap_tensors.
        self._storages: list[tuple[str, weakref.ref[torch.UntypedStorage]]] = []
        self._place: Place | None = None

    def install(self) -> None:
        patch.wrap(Optimizer, "__init__", self._optimizer_is_made)

    def _optimizer_is_made(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._by_hand, self._storages = False, []
        original(*args, **kwargs)

    def before_backward(self, roots: Any, frame: FrameType | None) -> None:
        recorder = self.recorder
        if not self._by_hand or recorder.journal.step:
            return
        self._storages, self._place = [], recorder.backward_place
        for number, leaf in enumerate(_leaves(roots)):
            name = recorder.names.get(id(leaf)) or f"leaf {number}"
            recorder.add_reading(recorder.site("leaf", name, frame, "forward"), Reading(leaf))
            if storage_of(leaf) and leaf.nbytes == leaf.untyped_storage().nbytes():
                self._storages.append((name, weakref.ref(leaf.untyped_storage())))

    def at_exit(self) -> None:
        """The last update shows in no later backward."""
        for name, reference in self._storages:
            if (storage := reference()) is not None:
                with observing.no_dispatch_hooks():
                    found = Reading(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
                self.recorder.add_reading(self.recorder.site("leaf", name, None, "other", place=self._place), found)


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
