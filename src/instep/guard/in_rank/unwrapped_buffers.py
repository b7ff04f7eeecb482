"""Finds the buffers of models that no DDP holds, and has them sampled as each step's forward pass begins."""

import torch
from torch.optim import Optimizer

from instep.guard import events
from instep.guard.in_rank import branches, buffers
from instep.guard.in_rank.models import ModelTracker
from instep.guard.in_rank.sampling import Samples
from instep.instrument import hooks, steps
from instep.instrument.graph_capture import Captures
from instep.instrument.journal import OnFailure, shielded
from instep.instrument.probe import Probe

_MOST_OPTIMIZERS = 8  # made before the first step, for which the models are searched


class UnwrappedBuffers(Probe):
    """Those of one job. Only a job that has any pays for the hook on modules."""

    def __init__(self, samples: Samples, models: ModelTracker, captures: Captures, on_failure: OnFailure) -> None:
        super().__init__(on_failure)
        self._samples, self._models, self._captures = samples, models, captures
        self._initial: buffers.InitialDigests = {}
        self._samplers: list[buffers.BufferSampler] = []
        self._known: set[tuple[int, str]] = set()
        # By id, the modules whose call shows that the forward pass is under way. Outer ones may synchronize first.
        self._inner: set[int] = set()
        self._optimizers = 0
        self._is_due = False

    def install(self) -> None:
        self.keep(hooks.on_module_call(self._on_module_call))

    def on_optimizer_made(self, optimizer: Optimizer) -> None:
        """This is the last moment before the first forward pass at which the guard hears of the model."""
        self._optimizers += 1
        if not steps.finished and self._optimizers <= _MOST_OPTIMIZERS and not self._captures.any():
            self._initial |= buffers.initial_digests(self._buffers_of(self._models.models_of(optimizer)))

    def add(self, optimizer: Optimizer, parameters: int) -> dict[int, int]:
        """`parameters` is the key of its undeclared ones, or 0. The result is `OptimizerLayout.buffers`."""
        roots = self._models.models_of(optimizer)
        found = [each for each in self._buffers_of(roots) if len(each.ranks) > 1 or (parameters and not each.ranks)]
        added = {}
        for each in buffers.in_sets(found):
            follows = 0 if each[0].ranks else parameters
            key = events.key(each[0].ranks, follows, [buffer.path for buffer in each])
            made = [self._models.made_at(buffer.module) for buffer in each]
            self._samplers.append(sampler := buffers.unwrapped_sampler(self._samples, key, each, made, self._initial))
            added[events.set_of(sampler.key)] = events.set_of(follows)
        if found:
            self._known |= {(id(each.module), each.name) for each in found}
            leaves = (each for root in roots for each in root.modules() if next(each.children(), None) is None)
            self._inner |= {*map(id, leaves), *(id(each.module) for each in found)}
        return added

    def after_step(self) -> None:
        if not self._samplers:
            return
        if branches.has_compiled():  # no hook is called in compiled code, and a new one would have it compiled again
            self._sample(is_early=True)
        else:
            self._is_due = True
            if not self.is_installed:
                self.install()

    def finish(self) -> None:
        for sampler in self._samplers:
            sampler.finish()

    def _buffers_of(self, roots: list[torch.nn.Module]) -> list[buffers.Buffer]:
        found = (each for root in roots for each in buffers.saved_buffers(root))
        return [each for each in found if (id(each.module), each.name) not in self._known]

    def _on_module_call(self, module: torch.nn.Module, /, *args: object, **kwargs: object) -> None:
        if self._is_due and id(module) in self._inner and torch.is_grad_enabled():
            self._sample(is_early=False)

    @shielded
    def _sample(self, is_early: bool) -> None:
        self._is_due = False
        for sampler in () if self._captures.any() else self._samplers:
            sampler.before_forward(steps.finished + is_early, is_early)
