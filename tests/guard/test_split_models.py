"""Drift where ranks split a model, and in buffers that no DDP holds."""

import pytest
from support import split_models

pytestmark = [pytest.mark.slow, pytest.mark.ci]


@pytest.mark.parametrize("name", split_models.HEALTHY)
def test_shards_stages_and_experts_are_no_drift(guarded, name):
    job = split_models.HEALTHY[name]
    outcome = guarded(job.source, world=job.world, prelude="")
    outcome.assert_clean(passed=["hang"] if name == "virtual stages" else ["hang", "drift"])
    assert ("drift" in outcome.report.not_applicable) == (name == "virtual stages"), outcome


@pytest.mark.parametrize("name", split_models.DRIFT)
def test_copies_that_diverge_are_named(guarded, name):
    job = split_models.DRIFT[name]
    outcome = guarded(job.source, world=job.world, prelude="", hosts=2 if name == "a router" else 1)
    outcome.assert_blames(job.slug, job.blamed)
    assert "DDP" not in outcome.finding.fix and not outcome.halted


BUFFERS = """
from torch.distributed.fsdp import fully_shard
class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codebook", torch.zeros(4))
    def forward(self, x):
        self.codebook.lerp_(x.detach().mean(0), 0.1)
        return x - self.codebook
model = nn.Sequential(nn.Linear(4, 4), {layer})
sharded = {sharded}
if sharded:
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (world,)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(6):
    {before}
    model(torch.randn(3, 4) + rank).square().sum().backward()
    for each in () if sharded else model.parameters():
        dist.all_reduce(each.grad)
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize("sharded", [False, True], ids=["by hand", "FSDP"])
def test_buffers_are_compared_without_ddp(guarded, sharded):
    def run(layer, before=""):
        return guarded(BUFFERS.format(layer=layer, sharded=sharded, before=before))

    run("Quantizer()").assert_blames("buffers-differ", "lerp_")
    statistics = run("nn.BatchNorm1d(4)").finding
    assert (statistics.slug, statistics.severity) == ("buffers-differ", "warning")
    run("Quantizer()", "dist.broadcast(model[1].codebook, 0)").assert_clean(passed=["drift"])


def test_shards_alone_leave_nothing_to_compare(guarded):
    outcome = guarded(BUFFERS.format(layer="nn.Tanh()", sharded=True, before=""))
    assert "drift" in outcome.report.not_applicable, outcome


def test_the_buffers_of_separate_models_are_not_compared(guarded):
    source = BUFFERS.format(layer="Quantizer()", sharded=False, before="").replace("dist.all_reduce(each.grad)", "pass")
    outcome = guarded("torch.manual_seed(rank)" + source)
    assert not outcome.report.findings and "drift" not in outcome.report.passed, outcome


def test_layers_that_were_copied_are_compared(guarded):
    outcome = guarded("""
    model = nn.Sequential(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, 0.0), 1), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(4):
        model(torch.randn(3, 2, 4) + rank).square().sum().backward()
        dist.all_reduce_coalesced([each.grad for each in model[1].parameters()])
        optimizer.step()
    """)
    assert outcome.finding.slug == "unowned-parameter" and "DDP" not in outcome.finding.fix, outcome


def test_master_copies_are_compared(guarded):
    source = """
    model = DDP(nn.Linear(4, 4))
    masters = [each.detach().clone().requires_grad_() for each in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.01)
    for step in range(4):
        model(torch.ones(4) * rank).sum().backward()
        for master, each in zip(masters, model.parameters()):
            master.grad = each.grad * {scale}
        optimizer.step()
    """
    guarded(source.format(scale=1)).assert_clean(passed=["drift"])
    assert guarded(source.format(scale="(rank + 1)")).finding.kind == "drift"


def test_a_group_written_in_python_is_not_checked(guarded):
    outcome = guarded("""
    class Own(dist.ProcessGroup):
        group_name = "own"
        def allreduce(self, tensors, options):
            return None
    dist.Backend.register_backend("own", lambda store, rank, size, timeout: Own(rank, size), devices=["cpu"])
    dist.new_group(backend="own")
    dist.barrier()
    """)
    assert "written in Python" in outcome.report.not_checked[0].reason, outcome
