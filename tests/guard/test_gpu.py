"""The guard on CUDA and real NCCL. Ranks share a GPU if there is only one. These run in the GPU-like mode too."""

import textwrap

import pytest
from support import gpu_like
from support.launching import INSTEP, TORCHRUN, TWO, Launch

pytestmark = [pytest.mark.gpu, pytest.mark.gpu_like]

RUN = [*INSTEP, "run", "--json", "report.json"]
LARGE = 8 if gpu_like.is_on() else 1 << 26  # more than NCCL buffers
SHARING = [gpu_like.sharing_one_gpu(rank) for rank in range(2)]
START = f"""
import os, time, torch, torch.distributed as dist
from torch import nn
rank, several = int(os.environ["RANK"]), torch.cuda.device_count() > 1
os.environ.update({{}} if several else {SHARING}[rank])
torch.cuda.set_device(rank * several)
dist.init_process_group("nccl")
torch.manual_seed(0)
"""
TRAIN = """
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
for step in range(100):
    linked = True
{before}
    optimizer.zero_grad()
    loss = model(torch.randn(4, 8, device="cuda") + rank, linked).square().mean()
    loss.backward()
    torch.cuda.set_sync_debug_mode("error")  # so the guard may not wait for the device as it samples the weights
    optimizer.step()
    torch.cuda.set_sync_debug_mode("default")
{after}
if rank == 0:
    print("weights", [each.tolist() for each in model.parameters()])
torch.cuda.synchronize()
dist.destroy_process_group()
"""
CAPTURE = """
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(4):
    optimizer.zero_grad(set_to_none=False)
    model(torch.ones(8, device="cuda") * rank).sum().backward()
    optimizer.step()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    optimizer.step()
graph.replay()
dist.destroy_process_group()
"""
EXCHANGE = """
def exchange(*operations):
    batch = [dist.P2POp(each, torch.ones({size}, device="cuda"), 1 - rank) for each in operations]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
dist.barrier()
exchange(dist.isend, dist.irecv)
for each in {order}:
    exchange(each)
torch.cuda.synchronize()
"""


def launch(folder, source, launcher=RUN):
    (folder / "train.py").write_text(START + source)
    return Launch(folder, *launcher, *TWO, "train.py")


def training(**parts):
    return TRAIN.format(**{name: textwrap.indent(parts.get(name, ""), "    ") for name in ("before", "after")})


FAULTS = {
    "cut graph": (training(before="linked = step < 7 or rank == 0", after="loss.item()"), "hang", "if linked"),
    "break": (training(before="if step == 7 and rank:\n    break"), "hang", "if step == 7"),
    "one write": (
        training(after="if step == 70 and rank:\n    model.module.head.weight.data.mul_(2)"),
        "drift",
        "mul_(2)",
    ),
    "last step": (
        training(before="if step == 99 and rank:\n    optimizer.param_groups[0]['lr'] = 1.0"),
        "drift",
        "'lr'",
    ),
    "receives first": (EXCHANGE.format(order="dist.irecv, dist.isend", size=LARGE), "hang", "batch_isend_irecv"),
    "sends first": (EXCHANGE.format(order="dist.isend, dist.irecv", size=LARGE), "hang", "batch_isend_irecv"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_names_the_line(tmp_path, name):
    source, kind, line = FAULTS[name]
    (finding,) = launch(tmp_path, source).wait(1).report["findings"]
    assert finding["kind"] == kind and line in finding["locations"][0]["source"]


def test_a_healthy_job_keeps_its_bits_and_gets_no_host_sync(tmp_path):
    stock, guarded = (launch(tmp_path, training(), launcher).wait(0) for launcher in (TORCHRUN, RUN))
    assert guarded.out.split("weights")[1] == stock.out.split("weights")[1]
    assert guarded.report["passed"] == ["hang", "drift"] and "complete" in guarded.report["examined"]["drift"]


def test_an_optimizer_step_can_be_captured(tmp_path):
    assert launch(tmp_path, CAPTURE).wait(0).report["passed"] == ["hang", "drift"]
