"""A finding's advice names the library, and following it clears the finding."""

from typing import NamedTuple

import pytest
from support.checking import Asker
from support.guarded_jobs import Jobs


class Remedy(NamedTuple):
    advice: str
    script: str  # with one {} for either of the two below
    broken: str
    fixed: str


TRAINING = """
import instep
model = DDP(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def backward():
    optimizer.zero_grad()
    model(torch.ones(4) * rank).sum().backward()
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
"""

GUARDED = {
    "skipped-backward": Remedy(
        "instep.keep(",
        """
class Synced(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient
class Sparse(Net):
    def forward(self, x, valid):
        features, volume = Synced.apply(self.first(x)), torch.zeros(4)
        if valid:
            volume = volume + features
        return self.second({})
model = DDP(Sparse(), find_unused_parameters=True)
for turn in range(4):
    model(torch.ones(4), (turn, rank) != (2, 1)).sum().backward()
""",
        "volume",
        "instep.keep(volume, features)",
    ),
    "unused-parameters": Remedy(
        "instep.keep(",
        """
class Idle(Net):
    def forward(self, x):
        loss = self.first(x).sum()
        return {}
model = DDP(Idle())
for _ in range(3):
    model(torch.ones(4)).backward()
""",
        "loss",
        "instep.keep(loss, self.second)",
    ),
    "split-branch": Remedy(
        "instep.agree(",
        """
for turn in range(4):
    bad = (turn, rank) == (2, 1)
    if {}:
        continue
    backward()
    optimizer.step()
""",
        "bad",
        'instep.agree(bad, "any")',
    ),
    "uneven-loop": Remedy(
        "instep.distribute",
        """
for index in {}:
    backward()
    optimizer.step()
""",
        "range(rank, 7, world)",
        "instep.distribute(range(7))",
    ),
    "mismatched-payload": Remedy(
        "instep.agree(",
        """
boxes = torch.ones(2 + rank)
boxes = nn.functional.pad(boxes, (0, {} - len(boxes)))
dist.all_gather([torch.empty_like(boxes) for _ in range(world)], boxes)
""",
        "len(boxes)",
        'instep.agree(len(boxes), "max")',
    ),
    "skipped-step": Remedy(
        "instep.agree(",
        """
for turn in range(6):
    backward()
    small = (turn, rank) != (2, 1)
    if {}:
        optimizer.step()
""",
        "small",
        'instep.agree(small, "all")',
    ),
    "hyperparameters-differ": Remedy(
        "instep.agree(",
        """
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
for turn in range(6):
    backward()
    optimizer.step()
    metric = turn if rank else -turn / 2
    scheduler.step({})
""",
        "metric",
        'instep.agree(metric, "mean")',
    ),
    "gradients-differ": Remedy(
        "instep.agree(",
        """
for _ in range(6):
    backward()
    count = 3 + rank
    model.module.bias.grad /= {}
    optimizer.step()
""",
        "count",
        'instep.agree(count, "mean")',
    ),
}


@pytest.fixture(scope="module")
def jobs():
    yield (jobs := Jobs())
    jobs.close()


@pytest.mark.parametrize("slug", GUARDED)
def test_the_guards_advice_works(slug, jobs, tmp_path_factory):
    remedy = GUARDED[slug]
    broken, fixed = (
        jobs.run(tmp_path_factory.mktemp("job"), TRAINING + remedy.script.format(line) + "dist.barrier()\n")
        for line in (remedy.broken, remedy.fixed)
    )
    assert broken.finding.slug == slug and remedy.advice in broken.finding.fix
    fixed.assert_clean()


AUDITED = """
import random, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split
import instep

class Shuffler:
    def __init__(self, data, rank=0, ranks=1):
        self.length, self.rank, self.ranks = len(data), rank, ranks
    def __len__(self):
        return self.length // self.ranks
    def __iter__(self):
        return iter(torch.randperm(self.length).tolist()[self.rank :: self.ranks])

def preview():
    torch.manual_seed(1)
    return torch.randn(4)

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
{first_seed}
inputs = torch.randn(61, 8, generator=torch.Generator().manual_seed(0)) + random.random()
data = TensorDataset(inputs, (inputs[:, :3] > 0).float())
{before_split}
training = random_split(data, [48, 13])[0]
{before_second_split}
held_out = random_split(data, [48, 13])[1]
net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 3))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
{second_seed}
loader = DataLoader(training, 16 // world, sampler={sampler})
tests = DataLoader(held_out, 4, sampler={test_sampler})
for epoch in range(3):
    model.train()
    for x, y in loader:
        loss_sum, count = ((model(x) - 1).square() * y).sum(), y.sum()
        optimizer.zero_grad()
        ({loss}).backward()
        optimizer.step()
        {after_step}
    model.eval()
    with torch.no_grad():
        totals = sum(torch.stack([(net(x) - y).square().sum(), torch.tensor(len(x))]) for x, y in tests)
    dist.all_reduce(totals)
    print(totals[0] / totals[1])
    {after_epoch}
dist.barrier()
"""
SOUND = {
    "first_seed": "instep.seed(0)",
    "before_split": "",
    "before_second_split": "instep.seed(0)",
    "second_seed": "instep.seed(0, per_rank=True)",
    "sampler": "instep.Sampler(training)",
    "test_sampler": "instep.Sampler(held_out, shuffle=False, pad=False)",
    "loss": 'loss_sum / instep.agree(count, "mean")',
    "after_step": "with instep.RngState.capture(): preview()",
    "after_epoch": "with instep.RngState.capture(): preview()",
}
# A finding, what its advice names, and the script before that was followed.
BEFORE = {
    "same-batches": ("instep.Sampler", {"sampler": "Shuffler(training)", "second_seed": ""}),
    "same-order": ("instep.Sampler", {"sampler": "DistributedSampler(training)"}),
    "ranks-overlap": ("instep.distribute", {"sampler": "Shuffler(training, rank, world)"}),
    "eval-padding": ("instep.Sampler", {"test_sampler": "DistributedSampler(held_out, shuffle=False)"}),
    "eval-drops-samples": ("instep.Sampler", {"test_sampler": "DistributedSampler(held_out, drop_last=True)"}),
    "ranks-overlap by the split": ("instep.seed(", {"before_split": "torch.manual_seed(rank)"}),
    "eval-leak": ("instep.seed(", {"before_second_split": ""}),
    "shared-by-ranks": ("per_rank=True", {"second_seed": ""}),
    "repeated-each-step": ("instep.RngState", {"after_step": "preview()"}),
    "repeated-each-epoch": ("instep.RngState", {"after_epoch": "preview()"}),
    "local-mean": ("instep.agree(", {"loss": "loss_sum / count"}),
    "unseeded-stream": (
        "instep.seed(",
        {
            "first_seed": "torch.manual_seed(0)",
            "before_second_split": "torch.manual_seed(0)",
            "second_seed": "torch.manual_seed(rank)",
        },
    ),
}


NORMALISED = """
import torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
import instep

dist.init_process_group("gloo")
instep.seed(0)
data, model = torch.randn(64, 8), nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
UNDER_DDP = """
model = nn.parallel.DistributedDataParallel(model)
for x in DataLoader(data, 16 // dist.get_world_size(), sampler=instep.Sampler(data)):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
"""
UNDER_EXACT = """
run = instep.Exact(model, shards=4)
for step in run.loader(data, 16, shuffle=True):
    optimizer.zero_grad()
    for x in step:
        run.backward(model(x).square().mean())
    optimizer.step()
"""


@pytest.fixture(scope="module")
def check():
    asker = Asker()
    yield lambda text: asker(text, skip=(), device="cpu")
    asker.close()


def advice_for(slug, report):
    fixes = {finding.slug: finding.fix for finding in report.findings}
    assert slug in fixes, (report.findings, report.not_checked)
    return fixes[slug]


@pytest.mark.parametrize(
    "sampler",
    ["instep.Sampler(training)", pytest.param("instep.distribute(Shuffler(training))", marks=pytest.mark.slow)],
)
def test_a_script_that_follows_all_advice_passes(sampler, check):
    report = check(AUDITED.format(**SOUND | {"sampler": sampler}))
    assert report.ok and {each.kind for each in report.findings} <= {"rounding"}, (report.findings, report.not_checked)


@pytest.mark.slow
@pytest.mark.parametrize("slug", BEFORE)
def test_without_one_piece_of_advice_it_is_given(slug, check):
    advice, changes = BEFORE[slug]
    assert advice in advice_for(slug.split()[0], check(AUDITED.format(**SOUND | changes)))


@pytest.mark.slow
def test_exact_clears_per_rank_batchnorm_and_rounding(check):
    assert "instep.Exact" in advice_for("per-rank-batchnorm", check(NORMALISED + UNDER_DDP))
    report = check(NORMALISED + UNDER_EXACT)
    assert report.ok and not report.findings, (report.findings, report.not_checked)
