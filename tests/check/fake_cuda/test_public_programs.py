"""Whole checks of habits that public training programs have. A line that ends in `# here` is the one to blame."""

import pytest
from support.checking import Asker

SHARDED = """
import os
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl", device_id=device)
torch.manual_seed(0)
with torch.device("meta"):
    model = nn.Sequential(nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 3))
fully_shard(model).to_empty(device=device)
for layer in model[::2]:
    layer.reset_parameters()
    assert layer.weight.dtype == torch.float32
    if layer.bias.dtype != torch.float32:
        raise TypeError
torch.manual_seed({seed})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    x = torch.randn(5, 8, device=device)  # here
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""

REPLICATED = """
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset

dist.init_process_group("nccl")
torch.cuda.set_device(rank := dist.get_rank())
torch.manual_seed(0)
rows, held_out = torch.randn(32, 8), torch.randn(15, 8)
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
sampler = DistributedSampler(rows)

def train(epoch):
    sampler.set_epoch(epoch)
    for x in DataLoader(rows, 8, sampler=sampler):
        model(x.cuda()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

@torch.no_grad()
def evaluate(loader):
    return [model(x.cuda()) for x in loader]
"""


@pytest.fixture(scope="module")
def check():
    asker = Asker()
    yield lambda text, *skip: asker(text, skip=skip, device="cpu")
    asker.close()


def assert_named(report, slug):
    faults = report.errors + report.warnings
    assert [each.slug for each in faults] == [slug], report
    assert any(each.source.endswith("# here") for each in faults[0].locations), report


def test_a_sharded_model_that_asserts_its_precision_passes(check):
    report = check(SHARDED.format(seed="1 + device.index"))
    assert report.ok and "scaling" in report.passed, report


def test_sharded_ranks_that_never_set_a_device_and_draw_the_same_batches(check):
    assert_named(check(SHARDED.replace("torch.manual_seed({seed})", ""), "scaling", "unrepeatable"), "same-batches")


@pytest.mark.parametrize(("rest", "count"), [("evaluate(DataLoader(Subset(held_out, [14])))", 0), ("", 1)])
def test_what_an_evaluation_drops_may_be_evaluated_apart(check, rest, count):
    even = "evaluate(DataLoader(held_out, 4, sampler=DistributedSampler(held_out, shuffle=False, drop_last=True)))"
    report = check(f"{REPLICATED}\ntrain(0)\n{even}\n{rest}", "scaling", "unrepeatable")
    assert [each.slug for each in report.findings] == ["eval-drops-samples"] * count and "hang" in report.passed


def test_a_moving_average_made_before_the_broadcast_is_not_a_replica(check):
    task = """
class Task(nn.Module):
    def __init__(self):
        super().__init__()
        self.average, self.net = nn.Linear(8, 8).cuda(), model

    def forward(self, x):
        return self.net(x)

torch.manual_seed(rank)
model = Task()
train(0)
"""
    report = check(REPLICATED + task, "unrepeatable")
    assert report.ok and "scaling" in report.passed, report


def test_the_users_modules_are_rewritten_once_for_all_launches(check, tmp_path):
    """The second run would be refused the import if it had to rewrite the module again."""
    (tmp_path / "helper.py").write_text("WIDTH = 8\n")
    script = f"""
import sys
from instep.instrument import source_rewriting
sys.path.append({str(tmp_path)!r})
if not os.environ["INSTEP_CHECK"].endswith("-0"):
    source_rewriting._compile = None
import helper
train(0)
"""
    report = check(f"import os\n{REPLICATED}{script}", "scaling")
    assert report.ok and "unrepeatable" in report.passed, report
    assert [each.name for each in tmp_path.iterdir()] == ["helper.py"]


def test_a_warm_up_that_advances_once_for_each_rank_is_no_scaled_rate(check):
    script = """
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda tick: min(tick / 500, 1))
optimizer.register_step_post_hook(lambda *_: [schedule.step() for _ in range(dist.get_world_size())] and None)
train(0), train(1)
"""
    slugs = [each.slug for each in check(REPLICATED + script, "unrepeatable").findings]
    assert "schedule-speed" in slugs and "scaled-learning-rate" not in slugs


@pytest.mark.parametrize("picks", ["torch.randint(32, (4,))  # here", "torch.arange(4) + (2 * step + rank) % 11"])
def test_one_stream_of_batches_in_which_the_rank_that_evaluates_runs_ahead(check, picks):
    """Ranks that walk a cycle of batches also meet each other's, and that is no fault."""
    script = f"""
if rank == 0:
    evaluate(held_out[torch.randint(len(held_out), (4,))] for _ in range(3))
for step in range(11):
    chosen = {picks}
    model(rows[chosen].cuda()).square().mean().backward()
    optimizer.step()
"""
    report = check(REPLICATED + script, "scaling", "unrepeatable")
    if picks.endswith("# here"):
        assert_named(report, "same-batches")
    else:
        assert report.ok, report


@pytest.mark.parametrize("when", ["rank == 0 and step % 5000 == 0 and step", "rank == 0 and step == 99_999"])
def test_a_hang_that_only_the_shortened_job_reaches_is_named(check, when):
    script = f"""
for step in range(100_000):
    model(rows[rank::2].cuda()).square().mean().backward()
    optimizer.step()
    if {when}:  # here
        dist.all_reduce(sum(evaluate(held_out[:1] for _ in range(2))))
dist.barrier()
"""
    assert_named(check(REPLICATED + script, "scaling", "unrepeatable"), "split-branch")


@pytest.mark.slow
def test_a_hang_that_only_the_longer_run_reaches_is_named(check):
    script = """
losses = []
for step in range(150):
    losses.append(model(rows[rank::2].cuda()).square().mean())
    losses[-1].backward()
    optimizer.step()
assert len(losses) == 150
if rank == 0:  # here
    dist.all_reduce(losses[-1].detach())
dist.barrier()
"""
    assert_named(check(REPLICATED + script, "scaling", "unrepeatable"), "split-branch")


def test_a_hang_that_the_shortening_makes_is_no_finding(check):
    script = """
message = torch.zeros(1).cuda()
if rank == 0:
    for row in range(40):
        evaluate([held_out])
        dist.broadcast(message, 0)
else:
    for row in range(40):
        dist.broadcast(message, 0)
for epoch in range(1000):
    train(epoch)
"""
    report = check(REPLICATED + script, "scaling", "unrepeatable")
    assert report.ok and "hang" in report.passed, report


def test_drift_is_named_though_the_ranks_are_inside_their_models_when_asked(check):
    script = """
import time
model.module.register_forward_hook(lambda *_: time.sleep(0.1))
for step in range(20):
    model.module(rows[rank::2].cuda()).square().mean().backward()  # here
    optimizer.step()
"""
    assert_named(check(REPLICATED + script, "scaling", "unrepeatable", "data", "rng"), "bypassed-wrapper")


def test_a_prefetcher_that_augments_each_sample_from_a_shared_stream_is_no_scaling_fault(check):
    script = """
import random
random.seed(0)

def prefetched(loader):
    ready = None
    for x in loader:
        x = x.cuda()
        for row in x:
            row *= random.random()
        if ready is not None:
            yield ready
        ready = x

for x in prefetched(DataLoader(rows, 4, sampler=sampler)):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
    assert not check(REPLICATED + script, "unrepeatable", "data", "rng").errors


def test_gathered_padding_is_followed_through_output_whose_other_lines_vary(check):
    script = """
import os
for line in range(int(os.environ["INSTEP_CHECK"].rpartition("-")[2])):
    print("loaded in 0.125 s")
train(0)
own = torch.cat(evaluate(DataLoader(held_out, 4, sampler=DistributedSampler(held_out, shuffle=False))))
dist.all_gather(parts := [own.clone(), own.clone()], own)
print(f"error {torch.cat(parts).abs().mean():.5f}")  # here
"""
    assert_named(check(REPLICATED + script, "scaling", "unrepeatable"), "eval-padding")


def test_a_seed_that_a_helper_sets_is_shown_with_the_helpers_call(check):
    script = """
def seed_all(seed, rank=0):
    torch.manual_seed(seed + rank)

seed_all(1)  # here
model = nn.Sequential(model, nn.Dropout())
train(0)
"""
    assert_named(check(REPLICATED + script, "scaling", "unrepeatable"), "shared-by-ranks")
