"""The guard's hooks on torch. They stay in place for the life of the process, and are idle outside a job."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType, ModuleType
from typing import Any

import torch
import torch.distributed as dist
import wrapt
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from instep.guard.in_rank import branches, compiled
from instep.guard.in_rank.backward import BackwardRecorder
from instep.guard.in_rank.collectives import Collectives
from instep.guard.in_rank.journal import RankJournal, report_failure
from instep.guard.in_rank.layouts import LayoutRecorder
from instep.guard.in_rank.models import ModelTracker
from instep.guard.in_rank.replicas import ReplicaSamplers
from instep.instrument import hooks, original_code, steps
from instep.instrument.graph_capture import Captures
from instep.instrument.journal import shielded
from instep.instrument.probe import Handle, Probe
from instep.torch_compat import autograd, c10d, ddp, dynamo


class JobState:
    """What a rank keeps for one job."""

    def __init__(self, journal: RankJournal, guard: "GuardProbe") -> None:
        self.journal, self.captures = journal, guard.captures
        self.backward = BackwardRecorder(journal, guard.models)
        self.collectives = Collectives(journal, self.backward, guard.fail)
        self._layouts = LayoutRecorder(guard.models, self.backward.first_graphs, guard.fail)
        self._layouts.probe.install()
        channels = self.collectives.channels
        self.replicas = ReplicaSamplers(journal, channels, guard.models, self._layouts, guard.captures, guard.fail)

    def remove_hooks(self) -> None:
        self._layouts.probe.remove()
        self.replicas.unwrapped_buffers.remove()


class GuardProbe(Probe):
    def __init__(self) -> None:
        super().__init__()
        self.job: JobState | None = None
        self.models, self.captures = ModelTracker(self.fail), Captures()
        self._finalizer = Handle(lambda: None)
        self._sees_collectives = False

    def install(self) -> None:
        self.models.install()
        self.captures.install()
        branches.connect(self.fail)
        self.keep(
            self.models,
            Handle(partial(self.watch, None)),
            hooks.on_call(*c10d.WAIT_SEAM, self._on_wait),
            hooks.on_call(*c10d.START_COALESCING_SEAM, self._on_start_coalescing),
            hooks.on_call(*c10d.END_COALESCING_SEAM, self._on_end_coalescing),
            hooks.on_backward(self._on_backward),
            hooks.on_call(*ddp.FORWARD_SEAM, self._on_ddp_forward),
            hooks.on_optimizer_made(self._on_optimizer_made),
            steps.listen(self._before_step, self._after_step),
        )
        self.wrap(*c10d.ESTIMATE_SEAM, self._around_estimate)
        wrapt.register_post_import_hook(self._watch_symmetric_memory, c10d.SYMMETRIC_MEMORY)
        original_code.registry.on_compile.append(self._watch_compiled_code)

    def watch(self, journal: RankJournal | None) -> None:
        """Begin to record a job, or with None stop."""
        if self.job:
            self.job.remove_hooks()
        if journal and not self._sees_collectives:  # a process that is alone in its group is spared the hook
            self._sees_collectives = True
            self.keep(hooks.on_collective(self._on_collective))
        self.job = JobState(journal, self) if journal else None
        branches.record_to(journal)
        self.ignore_freed_optimizers()
        if journal:
            finalize = dynamo.never_compile(lambda optimizer: self._on_optimizer_freed(optimizer))
            Optimizer.__del__ = finalize  # type: ignore[attr-defined]
            self._finalizer = Handle(partial(delattr, Optimizer, "__del__"))

    def ignore_freed_optimizers(self) -> None:
        """This must come before Python ends, as the hook cannot run once modules have been cleared."""
        self._finalizer.remove()

    def fail(self, error: Exception, function: str = "") -> None:
        """Any failure turns the guard off, since a call that it has missed would make a healthy job look stuck."""
        journal = self.job.journal if self.job else None
        self.watch(None)
        report_failure(journal, error)

    @shielded
    def _on_collective(self, operator: c10d.Operator, args: tuple[Any, ...], caller: FrameType | None) -> Any:
        return self.job.collectives.note(operator, args, caller) if self.job else None

    @shielded
    def _on_wait(self, work: dist.Work, *timeout: object, **named_timeout: object) -> hooks.After | None:
        after = self.job and self.job.collectives.waits.before_wait(work, bool(timeout or named_timeout))
        return shielded(after, self.fail) if after else None

    @shielded
    def _on_start_coalescing(self, *args: object, **kwargs: object) -> None:
        if self.job:
            self.job.collectives.waits.coalesced = []

    def _on_end_coalescing(self, *args: object, **kwargs: object) -> hooks.After:
        return self._after_end_coalescing

    @shielded
    def _after_end_coalescing(self, work: Any) -> None:
        if self.job:
            self.job.collectives.waits.end_coalescing(None if work is hooks.RAISED else work)

    @shielded
    def _on_backward(self, call: hooks.BackwardCall) -> None:
        if (job := self.job) and not autograd.in_backward():
            job.replicas.before_backward()
            job.backward.begin(call.roots, call.accumulates)

    @shielded
    def _on_ddp_forward(self, model: DistributedDataParallel, /, *args: object, **kwargs: object) -> None:
        if original_code.registry.has_swapped:  # a framework's loop has no marker that would do this
            original_code.registry.restore()
        if (job := self.job) and torch.is_grad_enabled() and (activity := self.models.note_forward(model)):
            job.replicas.before_forward(model, activity)

    @shielded
    def _on_optimizer_made(self, optimizer: Optimizer) -> None:
        if self.job:
            self.job.replicas.unwrapped_buffers.on_optimizer_made(optimizer)

    @shielded
    def _before_step(self, optimizer: Optimizer) -> None:
        if self.job:
            self.job.replicas.before_step(optimizer)

    @shielded
    def _after_step(self, optimizer: Optimizer) -> None:
        if self.job:
            self.job.replicas.after_step(optimizer)

    @shielded
    def _on_optimizer_freed(self, optimizer: Optimizer) -> None:
        if self.job:
            self.job.replicas.on_optimizer_freed(optimizer)

    @contextmanager
    def _around_estimate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Inductor does this while it compiles, which a rank with a warm cache does not."""
        with original(*args, **kwargs) as estimate:
            if job := self.job:
                job.collectives.is_estimating = True
            try:
                yield estimate
            finally:
                if job:
                    job.collectives.is_estimating = False

    @shielded
    def _watch_symmetric_memory(self, module: ModuleType) -> None:
        self.keep(*(hooks.on_call(module, name, self._on_symmetric_memory) for name in c10d.SYMMETRIC_MEMORY_SEAMS))

    @shielded
    def _on_symmetric_memory(self, *args: object, **kwargs: object) -> None:
        if self.job:
            self.job.collectives.channels.uncheck(1, "kernels that communicate through symmetric memory")

    def _watch_compiled_code(self) -> None:
        """Jobs that compile nothing are spared the patch."""
        self.wrap(torch.Tensor, "__bool__", self._around_truth)
        dynamo.pass_through(torch.Tensor.__bool__)

    @dynamo.pass_through
    def _around_truth(self, original: Callable[[torch.Tensor], bool], tensor: torch.Tensor) -> bool:
        truth = original(tensor)
        if not dynamo.is_tracing():
            self._on_truth(sys._getframe(2), truth)
        return truth

    @shielded
    def _on_truth(self, frame: FrameType, truth: bool) -> None:
        if self.job:
            compiled.mark_tensor_test(frame, truth)
