"""Recognises saved numbers that say when or how the job was started, and so may differ between equal trainings."""

import sys
import time
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch

from instep.instrument.tensors import array_of, is_dense

_TICKS_A_SECOND = 1, 10**3, 10**9  # the units in which scripts store the time of day
_SLACK_SECONDS = 3600.0  # a script may read the time of day before it imports torch, or round it


class IncidentalNumbers:
    def __init__(self) -> None:
        self._began, self._began_since_boot = time.time() - _SLACK_SECONDS, time.perf_counter()

    @cached_property
    def _arguments(self) -> set[float]:
        numbers = set()
        for word in sys.argv[1:]:
            with suppress(ValueError):
                numbers.add(float(word.rpartition("=")[2]))
        return numbers

    def include(self, value: Any) -> bool:
        """Whether it is a reading of a clock during this run, or a Python number that the command line gave."""
        if isinstance(value, int | float):
            return value in self._arguments or self._is_clock_reading(value)
        if type(value) is torch.Tensor and value.is_cpu and is_dense(value) and value.numel() == 1:
            value = array_of(value)
        is_one_number = isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "if"
        return is_one_number and self._is_clock_reading(value.item())

    def _is_clock_reading(self, number: float) -> bool:
        now = time.time() + _SLACK_SECONDS
        if any(self._began * ticks <= number <= now * ticks for ticks in _TICKS_A_SECOND):
            return True
        # This clock counts from the boot, so its readings are in the range of a counter of steps.
        is_fraction = isinstance(number, float) and not number.is_integer()
        return is_fraction and self._began_since_boot <= number <= time.perf_counter()
