"""Has the replicated parameters and buffers sampled at the right moments."""

import atexit
import threading
import weakref
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from instep.guard import events
from instep.guard.in_rank import backward, buffers, collectives, hooks, journal, parameters, wrappers
from instep.guard.in_rank.channels import Channels
from instep.guard.in_rank.sampling import Samples, captures
from instep.instrument import steps
from instep.torch_compat import autograd


class ReplicaSamplers:
    """Those of one job."""

    def __init__(self, opened: journal.Journal, channels: Channels) -> None:
        self.samples = Samples(opened)
        self._journal, self._channels = opened, channels
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, tuple[int, list[parameters.ParameterSampler]]]
        self._optimizers = weakref.WeakKeyDictionary()
        self._by_id: dict[int, list[parameters.ParameterSampler]] = {}  # weak references die before `__del__` runs
        self._models: weakref.WeakKeyDictionary[DistributedDataParallel, list[buffers.BufferSampler]]
        self._models = weakref.WeakKeyDictionary()
        self._stepping: list[parameters.ParameterSampler] = []

    def before_step(self, optimizer: Optimizer) -> None:
        size = sum([len(group["params"]) for group in optimizer.param_groups])
        known_size, samplers = self._optimizers.get(optimizer, (None, []))
        if known_size != size:
            world = self._journal.joined.world
            samplers = [] if self.samples.is_full else parameters.samplers_for(optimizer, self.samples, world)
            self._optimizers[optimizer] = size, samplers
            if samplers:
                self._by_id[id(optimizer)] = samplers
            else:
                self._by_id.pop(id(optimizer), None)
        self._stepping = samplers
        for sampler in samplers:
            sampler.before_step(optimizer, self._channels)

    def before_backward(self) -> None:
        for sampler in self._stepping:
            sampler.note_generators()

    def after_step(self, optimizer: Optimizer) -> None:
        for sampler in self._stepping:
            sampler.after_step(optimizer)
        self._stepping = []
        if not captures.any():
            self.samples.collect()
        self._journal.ring.append(events.STEP, steps.finished + 1)

    def before_forward(self, model: DistributedDataParallel, wrapper: wrappers.Wrapper) -> None:
        if (samplers := self._models.get(model)) is None:
            samplers = self._models[model] = (
                [] if self.samples.is_full else buffers.samplers_for(model, wrapper, self.samples)
            )
        for sampler in () if wrapper.joining else samplers:
            sampler.before_forward(self._channels)

    def on_optimizer_freed(self, optimizer: Optimizer) -> None:
        """A function that trains often returns before the job ends. The collector may call this at any moment."""
        samplers = self._by_id.pop(id(optimizer), [])
        if threading.get_ident() == self._journal.thread and autograd.is_plain_eager() and not captures.any():
            self._finish(optimizer, samplers)

    def finish(self, with_final_weights: bool) -> None:
        if self.samples.drain() and with_final_weights:
            for optimizer in list(self._optimizers):
                self._finish(optimizer, self._by_id.pop(id(optimizer), []))
            self.samples.drain()

    def _finish(self, optimizer: Optimizer, samplers: list[parameters.ParameterSampler]) -> None:
        for sampler in samplers:
            sampler.finish(optimizer)
        for buffer_sampler in [each for own in self._models.values() for each in own] if samplers else ():
            buffer_sampler.finish()


current: ReplicaSamplers | None = None


def install() -> None:
    captures.install()
    steps.listen(_listener("before_step"), _listener("after_step"))
    wrappers.on_training_forward.append(_listener("before_forward"))
    backward.on_begin.append(_listener("before_backward"))
    journal.on_change.append(_on_journal)
    atexit.register(_forget_finalizer)  # it could not run once Python has cleared the modules


def _listener(method: str) -> Any:
    return hooks.probe(lambda *args: getattr(current, method)(*args))


def _on_journal(opened: journal.Journal | None) -> None:
    global current
    current = ReplicaSamplers(opened, collectives.current.channels) if opened and collectives.current else None
    _forget_finalizer()
    if current:
        Optimizer.__del__ = _listener("on_optimizer_freed")  # type: ignore[attr-defined]


def finish(with_final_weights: bool) -> None:
    _forget_finalizer()
    if current:
        current.finish(with_final_weights)


def _forget_finalizer() -> None:
    if "__del__" in vars(Optimizer):
        del Optimizer.__del__  # type: ignore[attr-defined]
