"""Which saved numbers are taken for times."""

import random
import time

import numpy as np
import pytest
import torch

from instep.record.in_rank.incidental import IncidentalNumbers

pytestmark = pytest.mark.quick


def test_durations_are_told_from_metrics(monkeypatch):
    picker, boot, day = random.Random(0), 40_000, 1_800_000_000
    monkeypatch.setattr(time, "perf_counter", lambda: boot)
    monkeypatch.setattr(time, "time", lambda: day)
    numbers = IncidentalNumbers()
    boot, day = boot + 9000, day + 9000
    for _ in range(300):
        start, end = sorted(picker.randrange(40_000 * 10**9, 49_000 * 10**9) for _ in range(2))
        assert numbers.include(end / 1e9 - start / 1e9)
        metric = picker.uniform(0, 8)
        assert not any(map(numbers.include, [metric, float(np.float32(metric)), round(metric, 2), int(metric * 100)]))
    assert numbers.include(day - 0.1) and numbers.include((day - 0.1) - (day - 5000.7))


def test_a_tensor_that_holds_the_time_of_day():
    numbers = IncidentalNumbers()
    assert numbers.include(torch.tensor(time.time(), dtype=torch.float64)) and not numbers.include(torch.tensor(0.5))
