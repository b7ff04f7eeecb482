"""Recognises saved numbers that say when or how the job was started, and so may differ between equal trainings."""

import math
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
_ROUNDINGS = 4  # by which a sum of a few differences of readings may miss a whole number of nanoseconds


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
        """Whether it is a reading of a clock, a duration within this run, or a number that the command line gave."""
        if isinstance(value, int | float):
            return value in self._arguments or self._is_clock_reading(value) or self._is_duration(value)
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

    def _is_duration(self, number: float) -> bool:
        """The difference of two readings ends at the clock's last bit. A computed float64 goes on beyond that."""
        now = time.perf_counter()
        if not 0 < number <= now - self._began_since_boot or float(np.float32(number)) == number:  # as `.item()` gives
            return False
        nanoseconds = number * 1e9
        is_whole = abs(nanoseconds - round(nanoseconds)) <= _ROUNDINGS * math.ulp(now) * 1e9
        return not number % math.ulp(self._began) or (is_whole and not number % math.ulp(self._began_since_boot))
