"""Hooks, probes, the journal and the failure policy, in this process."""

import gc
import os
import signal
import traceback
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from instep.instrument import hooks, log, steps
from instep.instrument.journal import Journal, shielded
from instep.instrument.models import ModelRegistry
from instep.instrument.probe import Probe
from instep.instrument.topology import GradientGroup, ParameterLayout
from instep.instrument.topology_probe import TopologyProbe


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    gc.collect()  # a gloo group that is freed together with a DDP can deadlock
    dist.destroy_process_group()


def test_module_calls_are_patched_only_while_someone_listens():
    stock, model, seen = nn.Module.__call__, nn.Sequential(nn.ReLU()), []

    def listener(module, /, *args, **kwargs):
        seen.append(type(module).__name__)
        return lambda result: seen.append(result.item())

    with hooks.on_module_call(listener), hooks.on_module_call(lambda *args: seen.append("second")):
        model(torch.tensor(2.0))
    model(torch.tensor(3.0))
    assert seen == ["Sequential", "second", "ReLU", "second", 2.0, 2.0]
    assert nn.Module.__call__ is stock


def test_a_call_that_raises_is_told_and_its_traceback_has_no_frame_of_ours():
    seen = []
    with hooks.on_module_call(lambda *args: seen.append), pytest.raises(RuntimeError) as raised:
        nn.Linear(2, 2)(torch.ones(3))
    assert seen == [hooks.RAISED]
    assert not [each for each in traceback.extract_tb(raised.tb) if "instrument/hooks" in each.filename]


def test_patches_can_be_removed_in_any_order():
    owner, seen = SimpleNamespace(f=lambda x: x), []

    class Doubling(Probe):
        def install(self):
            self.wrap(owner, "f", lambda original, x: 2 * original(x))

    first, probe = hooks.on_call(owner, "f", seen.append), Doubling()
    probe.install()
    first.remove()
    assert owner.f(1) == 2 and not seen
    probe.keep(hooks.on_call(owner, "f", seen.append))
    assert owner.f(2) == 4 and seen == [2]
    with Doubling():
        probe.remove()
        assert owner.f(3) == 6
    assert owner.f(4) == 4 and seen == [2]


def test_backward_and_grad_are_both_seen():
    weight, calls, results = torch.ones(2, requires_grad=True), [], []
    with hooks.on_backward(lambda call: calls.append(call) or results.append):
        (loss := (3 * weight).sum()).backward(retain_graph=True)
        torch.autograd.grad(loss, weight)
    assert [(each.accumulates, each.keeps_graph, len(each.inputs)) for each in calls] == [
        (True, True, 0),
        (False, False, 1),
    ]
    assert calls[0].roots[0] is loss and results[1][0].tolist() == [3, 3]


def test_steps_are_counted_only_while_someone_listens():
    optimizer, seen = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1), []
    with steps.listen(after=seen.append):
        optimizer.step()
    counted = steps.finished
    optimizer.step()
    assert seen == [optimizer] and steps.finished == counted


def test_listeners_leave_compiled_code_as_it_is():
    graphs, seen = [], []
    model = torch.compile(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), backend=lambda g, _: graphs.append(g) or g.forward)
    inside = shielded(lambda: seen.append("inside"), print)
    whole = torch.compile(lambda x: (inside(), x + 1)[1], backend="eager", fullgraph=True)
    with hooks.on_module_call(lambda module, *args: seen.append(type(module).__name__)):
        for _ in range(3):
            whole(model(torch.ones(2)))
    assert len(graphs) == 1 and seen.count("OptimizedModule") == 3 and not {"Linear", "inside"} & set(seen)


def test_several_listeners_hear_each_collective(one_rank):
    seen = []
    with hooks.on_collective(lambda operator, args, caller: seen.append(operator.name)):
        with hooks.on_collective(lambda operator, args, caller: lambda work: seen.append("work")):
            dist.all_reduce(torch.ones(1))
        dist.broadcast(torch.ones(1), 0)
    dist.barrier()
    assert seen == ["all_reduce", "work", "broadcast"]


def test_the_registry_names_tensors_without_wrappers(one_rank):
    with ModelRegistry() as registry:
        inner = nn.Sequential(nn.Linear(2, 2))
        model = nn.parallel.DistributedDataParallel(inner)
        optimizer = torch.optim.SGD([*model.parameters(), nn.Parameter(torch.ones(1))], lr=1)
    registry.add_model(model, "net")
    names = [name for name, _ in registry.parameters_of(optimizer.param_groups)]
    assert names == ["net.0.weight", "net.0.bias", "param_groups[0][2]"]
    assert registry.name_of(inner[0]) == "net.0" and registry.wrapper_of(inner[0].weight).ranks == (0,)
    assert "torch.optim.SGD" in registry.optimizers[optimizer].place.source


def test_the_topology_probe_tells_what_ddp_declares(one_rank):
    written, inner = [], nn.Linear(2, 2)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(inner, ["bias"])
    with TopologyProbe(written.append) as probe:
        probe.add_model(nn.Linear(2, 2, bias=False))
        probe.add_model(nn.parallel.DistributedDataParallel(inner))
    assert [each.gradient_groups for each in written] == [(), (GradientGroup((0,)),), ()]
    assert dict(written[0].parameters) == {"weight": ParameterLayout("undeclared")}
    assert dict(written[2].parameters) == {"weight": ParameterLayout("ddp", (0,)), "bias": ParameterLayout("local")}


def _events(path):
    return list(log.Reader(path, str))


def test_a_failure_is_written_once_and_never_reaches_the_job(tmp_path):
    journal = Journal(str)
    journal.start(lambda: tmp_path / "events", lambda: "header")
    broken = journal.shielded(lambda: 1 / 0)
    assert broken() is None and broken() is None
    header, failure = _events(tmp_path / "events")
    assert header == "header" and "ZeroDivisionError" in failure
    with journal.paused(), pytest.raises(ZeroDivisionError):
        broken()


def test_what_a_signal_handler_raises_reaches_the_job():
    def preempted(number, frame):
        raise RuntimeError("preempted")

    before = signal.signal(signal.SIGUSR1, preempted)
    try:
        with pytest.raises(RuntimeError, match="preempted"):
            shielded(lambda: signal.raise_signal(signal.SIGUSR1), print)()
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_another_process_begins_its_own_file(tmp_path, monkeypatch):
    journal = Journal(str)
    journal.start(lambda: tmp_path / str(os.getpid()), lambda: "header")
    journal.write("parent")
    parent = tmp_path / str(os.getpid())
    monkeypatch.setattr(os, "getpid", lambda: 1)
    journal.write("child")
    assert _events(parent) == ["header", "parent"] and _events(tmp_path / "1") == ["header", "child"]
