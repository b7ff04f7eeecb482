"""Whole checks of habits that public training programs have. A line that ends in `# here` is the one to blame."""

import pytest
from scaled import Asker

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


@pytest.fixture(scope="module")
def check():
    asker = Asker()
    yield lambda text, *skip: asker(text, skip=skip, device="cpu")
    asker.close()


def assert_named(report, slug):
    assert [error.slug for error in report.errors] == [slug], report
    assert any(each.source.endswith("# here") for each in report.errors[0].locations), report


def test_a_sharded_model_that_asserts_its_precision_passes(check):
    report = check(SHARDED.format(seed="1 + device.index"))
    assert report.ok and "scaling" in report.passed, report


def test_sharded_ranks_that_never_set_a_device_and_draw_the_same_batches(check):
    assert_named(check(SHARDED.replace("torch.manual_seed({seed})", ""), "scaling", "unrepeatable"), "same-batches")
