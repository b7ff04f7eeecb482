"""Makes a long loop of the user's jump to its last turn, so that the script goes on to what comes after it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from instep.probes import loaders, position, steps
from instep.probes.audit import journal, timeline
from instep.records import check
from instep.records.plan import Limits

_SEQUENCES = (range, list, tuple, np.ndarray, torch.Tensor)
_STEPS_OF_AN_EPOCH = 6  # a turn with more is an epoch; fewer may be one batch's, with several optimizers


class Loops:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._passes = 0
        loaders.listen(began=self._pass)

    def _pass(self, *_: Any) -> None:
        self._passes += 1

    def shortened(self, values: Any) -> Any:
        turns = values.iterable if type(values).__module__.startswith("tqdm") else values
        if self._limits.whole is None or type(turns) not in _SEQUENCES or getattr(turns, "ndim", 1) == 0:
            return values
        if len(turns) <= self._limits.epochs or position.thread.depth or position.is_loading():
            return values
        return self._turns(iter(values), turns)

    def _work(self) -> tuple[int, int, int, int]:
        return steps.finished, self._passes, position.backwards, timeline.evaluations

    def _turns(self, turns: Iterator[Any], values: Sequence[Any]) -> Iterator[Any]:
        """The choice rests on the number of turns, and not on how much they did, which may differ between ranks."""
        limits, start = self._limits, self._work()
        assert limits.whole is not None
        for done, value in enumerate(turns, 1):
            yield value
            stepped, passes, backwards, evaluated = (now - then for now, then in zip(self._work(), start, strict=True))
            if not (stepped or backwards or evaluated) and done >= 2:
                yield from turns
                return
            is_epoch = stepped and (passes >= done or stepped > done * _STEPS_OF_AN_EPOCH)
            # A loop of backward passes with no step accumulates one gradient, and is left whole.
            is_long = len(values) > limits.whole and (stepped or not backwards)
            enough = done >= limits.epochs - 1 if is_epoch else is_long and done >= limits.head
            if enough and done < len(values) - 1:
                journal.once(check.Remark("shortened", "long loops were shortened to their first turns and their last"))
                yield values[-1]
                return
