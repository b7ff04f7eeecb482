"""Has the replicated parameters and buffers sampled at the right moments."""

import threading
import weakref

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from instep.guard import events
from instep.guard.in_rank import buffers, parameters
from instep.guard.in_rank.channels import Channels
from instep.guard.in_rank.journal import RankJournal
from instep.guard.in_rank.layouts import LayoutRecorder
from instep.guard.in_rank.models import DdpActivity, ModelTracker
from instep.guard.in_rank.sampling import Samples
from instep.guard.in_rank.unwrapped_buffers import UnwrappedBuffers
from instep.instrument import steps
from instep.instrument.graph_capture import Captures
from instep.instrument.journal import OnFailure
from instep.torch_compat import autograd


class ReplicaSamplers:
    """Those of one job."""

    def __init__(
        self,
        journal: RankJournal,
        channels: Channels,
        models: ModelTracker,
        layouts: LayoutRecorder,
        captures: Captures,
        on_failure: OnFailure,
    ) -> None:
        self._tracker, self._captures = models, captures  # nothing is sampled and no event is queried in a capture
        self.samples = Samples(journal)
        self.unwrapped_buffers = UnwrappedBuffers(self.samples, models, captures, on_failure)
        self._journal, self._channels, self._layouts = journal, channels, layouts
        self._logged_layouts: list[events.OptimizerLayout] = []
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, tuple[int, list[parameters.ParameterSampler]]]
        self._optimizers = weakref.WeakKeyDictionary()
        self._by_id: dict[int, list[parameters.ParameterSampler]] = {}  # weak references die before `__del__` runs
        self._models: weakref.WeakKeyDictionary[DistributedDataParallel, list[buffers.BufferSampler]]
        self._models = weakref.WeakKeyDictionary()
        self._stepping: list[parameters.ParameterSampler] = []

    def before_step(self, optimizer: Optimizer) -> None:
        size = 0
        for group in parameters.groups_of(optimizer):
            size += len(group["params"])
        known_size, samplers = self._optimizers.get(optimizer, (None, []))
        if known_size != size:
            samplers = [] if self.samples.is_full else self._new_samplers(optimizer)
            self._optimizers[optimizer] = size, samplers
            if samplers:
                self._by_id[id(optimizer)] = samplers
            else:
                self._by_id.pop(id(optimizer), None)
        self._stepping = samplers
        for sampler in samplers:
            sampler.before_step(optimizer, self._channels, self._captures)

    def _new_samplers(self, optimizer: Optimizer) -> list[parameters.ParameterSampler]:
        world = self._journal.joined.world
        samplers, layout = parameters.samplers_for(optimizer, self.samples, self._tracker, self._layouts, world)
        self._layouts.probe.remove()
        undeclared = next((each.key for each in samplers if not each.is_declared), 0)
        layout.buffers = self.unwrapped_buffers.add(optimizer, undeclared)
        if layout not in self._logged_layouts:  # a script may make an optimizer for each batch
            self._logged_layouts.append(layout)
            self._journal.log(layout)
        return samplers

    def before_backward(self) -> None:
        for sampler in self._stepping:
            sampler.note_generators()

    def after_step(self, optimizer: Optimizer) -> None:
        for sampler in self._stepping:
            sampler.after_step(optimizer)
        self._stepping = []
        self.unwrapped_buffers.after_step()
        if self.samples.are_on_the_way and not self._captures.any():
            self.samples.collect()
        self._journal.ring.append(events.STEP, steps.finished + 1)

    def before_forward(self, model: DistributedDataParallel, wrapper: DdpActivity) -> None:
        if (samplers := self._models.get(model)) is None:
            samplers = self._models[model] = (
                [] if self.samples.is_full else buffers.samplers_for(model, wrapper, self.samples)
            )
        for sampler in () if not samplers or wrapper.joining or self._captures.any() else samplers:
            sampler.before_forward(self._channels.position(wrapper.group_name))

    def on_optimizer_freed(self, optimizer: Optimizer) -> None:
        """A function that trains often returns before the job ends. The collector may call this at any moment."""
        samplers = self._by_id.pop(id(optimizer), [])
        if threading.get_ident() == self._journal.thread and autograd.is_plain_eager() and not self._captures.any():
            self._finish(optimizer, samplers)

    def finish(self, with_final_weights: bool) -> None:
        if self.samples.drain() and with_final_weights:
            for optimizer in list(self._optimizers):
                self._finish(optimizer, self._by_id.pop(id(optimizer), []))
            self.unwrapped_buffers.finish()
            self.samples.drain()

    def _finish(self, optimizer: Optimizer, samplers: list[parameters.ParameterSampler]) -> None:
        for sampler in samplers:
            sampler.finish(optimizer)
        for buffer_sampler in [each for own in self._models.values() for each in own] if samplers else ():
            buffer_sampler.finish()
