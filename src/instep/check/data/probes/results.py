"""Records what the script makes of an evaluation: what it sums or gathers, and the numbers that it then computes."""

import builtins
import functools
import sys
from collections import Counter
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from instep.check import events
from instep.check.probes import journal, position, timeline
from instep.instrument import hooks, user_code
from instep.instrument.probe import Handle, Probe
from instep.report.places import Place
from instep.torch_compat import modes, numpy_methods, patch

_MOST_NUMBERS = 1024  # in a tensor that may be a metric, such as a count for each class
_MOST_SUMS = 500  # a few for each batch of a shortened evaluation
_GATHERS = ("all_gather", "all_gather_object", "all_gather_into_tensor", "all_gather_single", "gather", "gather_object")


class ResultProbe(Probe):
    def __init__(self) -> None:
        super().__init__()
        self._evaluations_at_backward = 0
        self._forwards = timeline.ForwardCounter()
        self._sums = 0
        self._scalars: Counter[Place] = Counter()
        self._undo_reductions: list[patch.Undo] = []

    def install(self) -> None:
        self.keep_installed(self._forwards)
        self.keep(position.listen(backward=self._backward), Handle(self._stop_watching_reductions))
        self.keep(*(hooks.on_call(dist, name, self._before_sum) for name in ("all_reduce", "reduce")))
        self.keep(*(hooks.on_call(dist, name, self._before_gather) for name in _GATHERS if name in vars(dist)))

    def _backward(self) -> None:
        self._evaluations_at_backward = self._forwards.evaluations
        self._stop_watching_reductions()

    def _has_evaluated(self) -> bool:
        return self._forwards.evaluations > self._evaluations_at_backward

    def _before_sum(self, /, *args: Any, **kwargs: Any) -> hooks.After | None:
        if not self._has_evaluated() or position.is_loading():
            return None
        self._watch_reductions()
        return functools.partial(self._record_sum, args[0] if args else kwargs.get("tensor"))

    @journal.shielded
    def _record_sum(self, tensor: Any, work: Any) -> None:
        if work is not None or self._sums >= _MOST_SUMS:  # it is asynchronous, or it raised
            return
        with modes.without_overrides():
            if tensor.numel() <= _MOST_NUMBERS and not tensor.is_complex():
                self._sums += 1
                numbers = [float(each) for each in tensor.detach().flatten().tolist()]
                journal.write(events.Summed(position.place(), numbers))

    def _before_gather(self, /, *args: Any, **kwargs: Any) -> None:
        if self._has_evaluated():
            journal.once(events.Gathered(position.place()))
            self._watch_reductions()

    def _watch_reductions(self) -> None:
        """A metric becomes one number through one of these. They are watched only until training goes on."""
        if not self._undo_reductions:
            functions = [(torch.Tensor, "item"), (torch.Tensor, "__float__"), (builtins, "sum"), (np, "sum")]
            for owner, name in (*functions, *numpy_methods.sum_function()):
                watched = self._watched(owner, getattr(owner, name))
                self._undo_reductions.append(patch.replace(owner, name, watched))

    def _stop_watching_reductions(self) -> None:
        while self._undo_reductions:
            self._undo_reductions.pop()()

    def _watched(self, owner: Any, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        @patch.skipped_by_warnings
        def watched(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if _may_be_a_metric(result, owner, sys._getframe(1).f_code.co_filename):
                self._record_scalar(result)
            return result

        return watched

    @journal.shielded
    def _record_scalar(self, value: float) -> None:
        if position.is_loading() or position.thread.depth:
            return
        if (place := position.place()) and self._scalars[place] < events.MOST_SCALARS:
            self._scalars[place] += 1
            journal.write(events.Scalar(place, float(value)))


def _may_be_a_metric(value: Any, owner: Any, calling_file: str) -> bool:
    """Libraries call `sum`, and read integers from tensors, for their own bookkeeping, such as the sizes to gather."""
    if not isinstance(value, Real) or user_code.is_own_file(calling_file):
        return False
    is_bookkeeping = owner is builtins or (owner is torch.Tensor and not isinstance(value, float))
    return user_code.is_user_file(calling_file) or not is_bookkeeping
