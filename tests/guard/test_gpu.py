"""The guard on CUDA. With one GPU the ranks share it over gloo; with two they use NCCL."""

import textwrap

import pytest
from launching import INSTEP, TORCHRUN, TWO, Launch

pytestmark = pytest.mark.gpu

RUN = [*INSTEP, "run", "--json", "report.json"]
TRAIN = """
import os, torch, torch.distributed as dist
from torch import nn
rank, several = int(os.environ["RANK"]), torch.cuda.device_count() > 1
torch.cuda.set_device(rank * several)
dist.init_process_group("nccl" if several else "gloo")
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Sequential(nn.Linear(8, 8), nn.SyncBatchNorm(8)), nn.Linear(8, 1)
    def forward(self, x, linked):
        features = self.backbone(x)
        if linked:
            x = x + features
        return self.head(x)
model = nn.parallel.DistributedDataParallel(Net().cuda(), find_unused_parameters=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(200):
    linked = True
{before}
    optimizer.zero_grad()
    loss = model(torch.randn(4, 8, device="cuda") + rank, linked).square().mean()
    loss.backward()
    optimizer.step()
{after}
torch.cuda.set_sync_debug_mode("default")
if rank == 0:
    print([each.tolist() for each in model.parameters()])
torch.cuda.synchronize()
dist.destroy_process_group()
"""


def launch(folder, launcher=RUN, **parts):
    parts = {name: textwrap.indent(parts.get(name, ""), "    ") for name in ("before", "after")}
    (folder / "train.py").write_text(TRAIN.format(**parts))
    return Launch(folder, *launcher, *TWO, "train.py")


@pytest.mark.parametrize(
    ("parts", "kind", "line"),
    [
        ({"before": "linked = step < 7 or rank == 0", "after": "loss.item()"}, "hang", "if linked"),
        ({"before": "if step == 7 and rank:\n    break"}, "hang", "if step == 7"),
        ({"after": "if step == 7 and rank:\n    model.module.head.weight.data.mul_(2)"}, "drift", "mul_(2)"),
    ],
)
def test_names_the_line(tmp_path, parts, kind, line):
    (finding,) = launch(tmp_path, **parts).wait(1).report["findings"]
    assert finding["kind"] == kind and line in finding["locations"][0]["source"]


def test_a_healthy_job_keeps_its_bits(tmp_path):
    stock, guarded = (launch(tmp_path, launcher).wait(0) for launcher in (TORCHRUN, RUN))
    assert guarded.out == stock.out and guarded.report["passed"] == ["hang", "drift"]


def test_watching_the_weights_does_not_wait_for_the_device(tmp_path):
    again = "\n".join(f"torch.cuda.set_sync_debug_mode({mode!r})\noptimizer.step()" for mode in ("error", "default"))
    assert launch(tmp_path, after=again).wait(0).report["passed"] == ["hang", "drift"]
