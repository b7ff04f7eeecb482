"""The probes of `scaling`, installed in this process."""

from types import SimpleNamespace

import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler

from instep.check.scaling import events
from instep.check.scaling.probes import plugin, schedules
from instep.check.scaling.probes.context import ProbeContext
from instep.check.shorten import hooks
from instep.torch_compat import optimizers


@pytest.mark.parametrize(
    ("make", "length", "error"),
    [
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 10), 6000, ""),
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20), 21, ""),
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: [1, 0.5, 0.2][step]), 3, "IndexError"),
    ],
)
def test_a_forecast_tells_of_an_error_that_is_not_the_schedules_end(make, length, error):
    scheduler = make(torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1))
    rates, raised = schedules.run_on(scheduler, scheduler.get_last_lr())
    assert (len(rates), raised.partition("(")[0]) == (length, error)


def test_the_probes_can_be_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(hooks, "installed", lambda: SimpleNamespace(waives_dtypes=False))

    def patched():
        return torch.from_numpy, torch.nn.utils.clip_grad_norm_, torch.nn.BatchNorm1d.forward, torch.ones(1).dtype

    stock = patched()
    config = events.ReplayConfig(role="record", batch_source="rows", float64=True, traced=0, fixed_norms=True)
    with plugin.ReplayProbes(ProbeContext(config, tmp_path)):
        assert all(now != before for now, before in zip(patched(), stock, strict=True))
    assert patched() == stock


def test_torch_still_has_the_methods_that_are_told_by_name():
    assert hasattr(ZeroRedundancyOptimizer, optimizers.ZERO_MAKES_OPTIMIZER)
    assert hasattr(lr_scheduler.LRScheduler, optimizers.SCHEDULER_STARTS)
