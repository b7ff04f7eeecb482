"""Kinds of hang that the labelled scripts do not cover, and waits that are no hang."""

import os
import subprocess
import sys

import pytest
from support import gpu_like
from support.guarded_jobs import JOB

from instep.guard.launcher import Watcher

LOOP = """
model = DDP(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def step():
    optimizer.zero_grad()
    model(torch.ones(4) * rank).sum().backward()
    optimizer.step()
"""

FAULTS = {
    "reduce op": ("mismatched-payload", "all_reduce", """
dist.all_reduce(torch.ones(2), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank == 1])
"""),
    "root": ("mismatched-payload", "broadcast", """
dist.broadcast(torch.ones(2), src=rank)
"""),
    "swapped": ("swapped-calls", "if rank == 1", """
loss, accuracy = torch.ones(1), torch.zeros(1)
if rank == 1:
    dist.all_reduce(loss)
    dist.all_reduce(accuracy)
else:
    dist.all_reduce(accuracy)
    dist.all_reduce(loss)
dist.barrier()
"""),
    "comprehension": ("split-branch", "if len(name)", """
def total(name):
    dist.all_reduce(torch.ones(len(name)))
[total(name) for name in ("a", "bb", "ccc") if len(name) != 2 or rank != 1]
"""),
    "exit": ("split-branch", "if index == 3", """
for index in range(5):
    step()
    if index == 3 and rank == 1:
        sys.exit(0)
"""),
    "group made by some": ("split-branch", "if rank != 1", """
if rank != 1:
    dist.new_group()
dist.barrier()
"""),
    "functional collective after a peer left": ("uneven-loop", "for _ in", """
from torch.distributed import _functional_collectives as functional
for _ in range(3 - (rank == 1)):
    functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD).sum().item()
dist.destroy_process_group()
"""),
    "a lost peer that the script turns into an exit status": ("split-branch", "if rank != 1", """
try:
    if rank != 1:
        time.sleep(1)
        dist.all_reduce(torch.ones(2))
except RuntimeError:
    sys.exit(1)
dist.destroy_process_group()
"""),
    "buffers broadcast to a peer that is in another group": ("split-branch", "if rank != 1", """
normed, other = DDP(nn.BatchNorm1d(2)), dist.new_group()
if rank != 1:
    normed(torch.randn(3, 2))
dist.barrier(other)
"""),
    "clean-up hides an error": ("exception-before-collective", "1 /", """
try:
    for index in range(5):
        step()
        1 / (index != 2 or rank != 1)
finally:
    dist.barrier()
"""),
    "harmless branches around the culprit": ("split-branch", "if index == 4", """
for index in range(6):
    if rank == 0:
        print(index)
    if index == 4 and rank == 1:
        continue
    scale = 2 if (index + rank) % 2 else 1
    step()
dist.barrier()
"""),
    "a generator that ends early": ("uneven-loop", "in batches()", """
def batches():
    left = 4 - (rank == 1)
    while left:
        left -= 1
        yield left
for _ in batches():
    step()
dist.barrier()
"""),
    "after a hot loop": ("split-branch", "if index == 2", """
def tokens(text):
    return [word.upper() for word in text if word != " "]
for index in range(4):
    for _ in range(3000 + 500 * rank):
        if len(tokens("a b c")) > 5:
            break
    if index == 2 and rank == 1:
        dist.barrier()
    step()
"""),
    "uneven data behind a dataset and a collate with branches": ("uneven-loop", "for x in loader", """
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 6 + 2 * (rank > 0)
    def __getitem__(self, index):
        if index % 3 == rank:
            return torch.zeros(4)
        return torch.ones(4)
def collate(rows):
    return torch.stack([torch.relu(row) for row in rows])
net = DDP(nn.Linear(4, 1))
loader = torch.utils.data.DataLoader(Rows(), 2, collate_fn=collate)
for epoch in range(2):
    for x in loader:
        net(x).sum().backward()
    dist.barrier()
"""),
    "too long ago for the ring": ("split-branch", "if index == 3", JOB + """
from instep.guard.ring import Ring
for index in range(40):
    if index == 3 and rank == 1:
        continue
    step()
    time.sleep(0.01)
    [*map(job().journal.ring.append, [5 << 60] * (Ring.CAPACITY // 24), [index] * Ring.CAPACITY)]
dist.barrier()
"""),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.usefixtures("short_grace")
def test_names_the_line(guarded, name):
    slug, text, source = FAULTS[name]
    if gpu_like.is_on() and name.startswith("buffers broadcast"):
        pytest.skip("NCCL may pass a broadcast on without waiting for every member, so this cannot be proven")
    outcome = guarded(LOOP + source, world=3)
    outcome.assert_blames(slug, text)
    assert outcome.halted == (slug != "swapped-calls")


@pytest.mark.parametrize("name", ["reduce op", "exit", "harmless branches around the culprit", "swapped"])
@pytest.mark.usefixtures("short_grace")
def test_names_the_same_line_across_hosts(guarded, name):
    slug, text, source = FAULTS[name]
    guarded(LOOP + source, world=4, hosts=2).assert_blames(slug, text)


def test_parameters_that_no_rank_uses_any_more(guarded):
    outcome = guarded("""
    class Net(nn.ModuleList):
        def forward(self, x, warm):
            x = self[0](x)
            if warm:
                x = self[1](x)
            return x
    model = DDP(Net([nn.Linear(2, 2), nn.Linear(2, 2)]))
    for step in range(6):
        model(torch.ones(2), step < 3).sum().backward()
    """)
    outcome.assert_blames("unused-parameters", "if warm")
    assert "`1.weight`" in outcome.finding.message and "`0.weight`" not in outcome.finding.message


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_long_wait_is_explained_and_left_alone(guarded, hosts):
    source = "if rank == 1:\n    time.sleep(2.5)  # saving\ndist.barrier()"
    outcome = guarded(source, hosts=hosts, explain_after=0.5)
    assert outcome.statuses == [0, 0] and not outcome.report.findings
    assert "rank 0 waits for rank 1 in barrier()" in outcome.notices[0]
    assert "time.sleep(2.5)  # saving" in outcome.notices[0]


@pytest.mark.parametrize(
    ("death", "told"),
    [("raise KeyError('label')", "raised KeyError: 'label'"), ("os.kill(os.getpid(), 9)", "was killed")],
)
def test_a_rank_that_dies_is_named_and_is_no_hang(guarded, death, told):
    outcome = guarded(f"{LOOP}step()\nif rank == 1:\n    {death}\nstep()")
    assert not outcome.report.findings and not outcome.halted
    assert "rank 1 failed first" in outcome.notices[0] and told in outcome.notices[0]
    assert "hang" not in outcome.report.passed


@pytest.mark.not_gpu_like("NCCL cannot receive from any source")
def test_calls_that_cannot_be_counted_are_not_passed(guarded):
    outcome = guarded("dist.send(torch.ones(1), 0) if rank else dist.recv(torch.ones(1))")
    outcome.assert_clean(passed=())
    assert "any source" in outcome.report.not_checked[0].reason


def test_a_probe_that_fails_turns_the_guard_off_once(guarded):
    outcome = guarded(f"{LOOP}sys.modules['instep.guard.in_rank.collectives']._flat = None\nstep()\nstep()")
    assert outcome.statuses == [0, 0] and not outcome.report.passed
    assert len(outcome.notices) == 1 and "the guard is off" in outcome.notices[0]


def test_a_torch_that_lacks_a_seam_is_not_checked(tmp_path):
    source = (
        "import instep.guard.in_rank.attach as guard, instep.torch_compat.c10d as c10d\nc10d.WAIT_SEAM = c10d, 'gone'"
    )
    with Watcher() as watcher:
        command = [sys.executable, "-c", f"{source}\nguard.attach()"]
        done = subprocess.run(command, env=os.environ | watcher.environment, capture_output=True, timeout=120)
    assert done.returncode == 0 and done.stderr.count(b"the guard is off") == 1
    assert ["gone" in each.reason for each in watcher.report.not_checked] == [True, True]


@pytest.mark.parametrize(
    ("call", "severity"), [("all_reduce(value)", "error"), ("all_gather([value] * 2, value)", "warning")]
)
def test_values_that_were_mixed_up_are_reported_once_and_the_job_goes_on(guarded, call, severity):
    outcome = guarded(f"""
    metrics = {{"loss": 1.0, "accuracy": 2.0}} if rank else {{"accuracy": 2.0, "loss": 1.0}}
    for epoch in range(4):
        for name in metrics:
            value = torch.tensor(metrics[name])
            dist.{call}
        time.sleep(0.1)
    """)
    assert (outcome.finding.slug, outcome.finding.severity) == ("unordered-loop", severity)
    assert outcome.statuses == [0, 0] and not outcome.halted


def test_two_blocking_sends_are_not_blamed_on_the_branch_that_gives_the_roles(guarded):
    outcome = guarded("""
    def first():
        dist.send(torch.ones(2), 1)
        dist.recv(torch.ones(2), 1)
    def second():
        dist.send(torch.ones(2), 0)
        dist.recv(torch.ones(2), 0)
    if rank == 0:
        first()
    else:
        second()
    torch.ones(1).item()
    """)
    outcome.assert_blames("circular-wait", "dist.send")
    assert "send before they receive" in outcome.finding.message and "agree" not in outcome.finding.fix


def test_a_rank_that_is_saving_may_finish(guarded, tmp_path):
    source = """
    pair = dist.new_group([0, 1])
    if rank == 2:
        time.sleep(1.5)
        open("checkpoint", "w").close()
    else:
        dist.all_reduce(torch.ones(1 + rank), group=pair)
    dist.barrier()
    """
    assert guarded(source, world=3).halted and (tmp_path / "checkpoint").exists()
