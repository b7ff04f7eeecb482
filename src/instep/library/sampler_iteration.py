"""One iteration of a `Sampler`, and how much of it the script has trained on."""

import threading
import weakref
from collections.abc import Callable
from functools import cache
from inspect import CO_GENERATOR

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from instep.library import control_flow, ranks
from instep.library.errors import ExactError
from instep.library.generators import is_scripts
from instep.torch_compat import training as internals

_PASS_IT = "pass their number on this rank as state_dict(consumed=...)"


class SamplerIteration:
    """A wrapper that prefetches shows at the start: it takes more batches for the first step than for the second."""

    def __init__(self, sampler: object, was_ahead: bool | None, at_first_step: Callable[[], None]) -> None:
        self.consumer = internals.consumer_of(sampler)
        self.trains = torch.is_grad_enabled()
        self.given = 0
        self.finished = False
        self.before_model = True  # until the model has run on a batch
        self._steps_at_start = _optimizer_steps().count
        self._steps_at_end: int | None = None
        self._was_ahead, self._at_first_step = was_ahead, weakref.WeakMethod(at_first_step)
        self._nodes, self._threads = internals.graph_nodes(), {threading.get_ident()}
        self._first_batches: int | None = None  # taken before the model ran
        self._at_steps: list[tuple[int, int]] = []  # batches and samples given, at the first two steps on new batches
        self._outer_loops = control_flow.loops_around(control_flow.stack())
        self._step_loop: control_flow.LoopStatement | None = None
        self._site, self._collectives = _site(), _collectives()
        self._has_run_model: bool | None = None  # known at its end
        _optimizer_steps().iterations.add(self)

    def look_for_model(self) -> None:
        """Before an index is given, while `before_model`."""
        self._threads.add(threading.get_ident())
        if not self.consumer or not self.trains or internals.graph_nodes() != self._nodes:
            self._end_first_batches()

    def end(self) -> None:
        self._steps_at_end = _optimizer_steps().count
        if not (self.finished and self._has_workers()):
            self._has_run_model = internals.graph_nodes() != self._nodes
        if self.before_model and not self._has_workers():
            self._end_first_batches()

    def is_whole(self) -> bool:
        """Workers that read ahead can finish an iteration of which the script has seen one batch."""
        return self.finished and not (self.consumer and self.consumer.is_behind())

    def has_stepped(self) -> bool:
        if self._steps_at_end is None or (self.finished and self._has_workers()):
            return self._steps_at_start != _optimizer_steps().count
        return self._steps_at_start != self._steps_at_end

    def is_joint_training(self) -> bool:
        """Whether it seems to train together with other ranks, which it may do without a torch optimizer."""
        has_run_model = internals.graph_nodes() != self._nodes if self._has_run_model is None else self._has_run_model
        is_more_than_a_look = has_run_model or (self.consumer.batches() if self.consumer else self.given) > 1
        return self.trains and is_more_than_a_look and _collectives() != self._collectives

    def is_begun_again(self) -> bool:
        """Whether the statement that began it is running again, as in a loop over epochs and not after a warm-up."""
        return self._site == _site()

    def is_a_peek(self) -> bool:
        """Whether a DataLoader gave one batch of it or ran without gradients, and nothing trained."""
        if not self.consumer or self._steps_at_start != _optimizer_steps().count:
            return False
        return not self.trains or (self.consumer.batches() <= 1 and not self.is_whole())

    def is_ahead(self) -> bool | None:
        """Whether something other than the DataLoader's workers reads ahead of the training, if that is known."""
        if not self.consumer or not self._at_steps:
            return self._was_ahead
        if len(self._threads) > 1:
            return True
        (batches, samples), *later = self._at_steps
        if self.consumer.batch_size is None and (not later or later[0][1] == samples):  # a pool, as for bucketing
            return True if later else self._was_ahead
        if (batches if self._first_batches is None else self._first_batches) <= 1:
            return False
        return batches > later[0][0] - batches if later else self._was_ahead

    def consumed(self) -> int:
        ahead = self.is_ahead()
        drained = self.is_whole() and not (self._step_loop and self._step_loop.holds(control_flow.stack()))
        if (ahead or (ahead is None and self.consumer and self._at_steps)) and self.given and not drained:
            raise ExactError(
                f"something {'reads' if ahead else 'may read'} ahead of the training, such as a prefetching wrapper "
                f"or a batch sampler with a pool, so a resume would skip samples that were not used: {_PASS_IT}"
            )
        if not self.consumer or not self.consumer.has_workers or self.is_whole():
            return self.given
        if self.consumer.batch_size is None:
            raise ValueError(
                "loader workers read ahead through a custom batch sampler, so this sampler cannot tell which samples "
                f"were used: {_PASS_IT}"
            )
        return min(self.consumer.batches() * self.consumer.batch_size, self.given)

    def note_step(self) -> bool:
        """After an optimizer's step. Whether later ones are of interest."""
        is_open = self.consumer.is_alive() if self.consumer else self._steps_at_end is None
        counts = (self.consumer.batches() if self.consumer else self.given), self.given
        if not self._at_steps:
            self._threads.add(threading.get_ident())
            loops = control_flow.loops_around(control_flow.stack())
            own = [each for each in loops if each not in self._outer_loops and not internals.is_torchs(each.code)]
            # Another thread's stack does not tell which loops lie outside the iteration.
            self._step_loop = (own[0] if len(self._threads) > 1 else own[-1]) if own else None
            if ((is_open and self.trains) or len(self._threads) > 1) and (callback := self._at_first_step()):
                callback()
        if not self._at_steps or counts[0] != self._at_steps[0][0]:
            self._at_steps.append(counts)
        return is_open and len(self._at_steps) < 2

    def _has_workers(self) -> bool:
        return self.consumer is not None and self.consumer.has_workers

    def _end_first_batches(self) -> None:
        self.before_model, self._first_batches = False, self.consumer.batches() if self.consumer else 0


def _site() -> object:
    """The script's innermost instruction outside generators, which may wrap every loader."""
    own = [each for each in control_flow.frames() if is_scripts(each.f_code, each.f_globals)]
    return next(
        ((each.f_code, each.f_lasti) for each in reversed(own) if not each.f_code.co_flags & CO_GENERATOR), None
    )


def _collectives() -> int:
    return internals.collectives_issued() if ranks.joined() else 0


class _StepCounter:
    def __init__(self) -> None:
        self.count = 0
        self.iterations: weakref.WeakSet[SamplerIteration] = weakref.WeakSet()

    def __call__(self, *arguments: object) -> None:
        if not internals.is_tracing():
            self.count += 1
            for iteration in list(self.iterations) if self.iterations else ():
                if not iteration.note_step():
                    self.iterations.discard(iteration)


@cache
def _optimizer_steps() -> _StepCounter:
    counter = _StepCounter()
    register_optimizer_step_post_hook(counter)
    return counter
