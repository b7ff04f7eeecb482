"""Whole checks of scripts with models of billions of parameters."""

import pytest
from support.checking import Asker

pytestmark = pytest.mark.slow

BEGIN = """
import os, tempfile
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)
folder = tempfile.mkdtemp()
LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
rows = torch.randint(32000, (16, 12))
sampler = torch.utils.data.DistributedSampler(rows)
loader = torch.utils.data.DataLoader(rows, batch_size=2, sampler=sampler)
"""
PRETRAINED = "model = AutoModelForCausalLM.from_pretrained(folder, device_map={'': rank})\n"
DDP = "model = torch.nn.parallel.DistributedDataParallel(model.cuda(), device_ids=[rank])\n"
LOOP = """
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
for ids in loader:
    ids = ids.cuda()
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
FSDP = """
from torch.distributed.fsdp import fully_shard
with torch.device("meta"):
    model = LlamaForCausalLM(LlamaConfig())
for layer in model.model.layers:
    fully_shard(layer)
fully_shard(model)
model.to_empty(device="cuda")
model.init_weights()
"""
ZERO = """
import deepspeed
from transformers.integrations import HfDeepSpeedConfig
settings = {"train_micro_batch_size_per_gpu": 2, "train_batch_size": 2 * world, "zero_optimization": {"stage": 3}}
BUILD
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=settings)
for ids in loader:
    ids = ids.to(engine.device)
    engine.backward(engine(input_ids=ids, labels=ids).loss)
    engine.step()
"""
SLOW_QUESTIONS = "scaling", "unrepeatable"


@pytest.fixture(scope="module")
def check():
    asker = Asker("from transformers import AutoModelForCausalLM, LlamaForCausalLM")
    yield lambda *parts, skip=SLOW_QUESTIONS, **options: asker(BEGIN + "".join(parts), skip=skip, **options)
    asker.close()


def scaled(report):
    return next(each for each in report.remarks if each.startswith("scaled down"))


@pytest.mark.ci
@pytest.mark.parametrize("model", [PRETRAINED + DDP, FSDP], ids=["pretrained", "meta"])
def test_every_question_is_answered(check, model):
    report = check(model, LOOP, skip=())
    assert report.ok and {"unrepeatable", "scaling"} <= {*report.passed}, report
    assert "from 6.7 billion to" in scaled(report)


def test_a_fault_is_still_found(check):
    report = check(PRETRAINED, DDP, LOOP.replace(".loss\n", ".loss * len(ids)\n"), skip=["unrepeatable"])
    assert [each.kind for each in report.errors] == ["scaling"], report


@pytest.mark.parametrize(
    "build",
    [
        "with deepspeed.zero.Init(config_dict_or_path=settings):\n    model = LlamaForCausalLM(LlamaConfig())",
        "kept = HfDeepSpeedConfig(settings)\nmodel = AutoModelForCausalLM.from_pretrained(folder)",
    ],
    ids=["own", "transformers"],
)
def test_zero_init(check, build):
    report = check(ZERO.replace("BUILD", build), skip=["scaling"])
    assert "unrepeatable" in report.passed and not report.errors, report
    assert "from 6.7 billion" in scaled(report)


@pytest.mark.ci
def test_a_layer_number_gets_the_layers_back(check):
    report = check(PRETRAINED, "model.model.layers[20].requires_grad_(False)\n", DDP, LOOP)
    assert report.ok and "kept its layers" in scaled(report), report


def test_a_layer_sized_by_an_earlier_config_fits(check):
    head = "head = torch.nn.Linear(AutoConfig.from_pretrained(folder).hidden_size, 32000, bias=False)\n"
    report = check(head, PRETRAINED, "model.lm_head, model.config.vocab_size = head, 32000\n", DDP, LOOP)
    assert report.ok and "kept" not in scaled(report), report


def test_a_width_that_cannot_be_given_back_is_not_blamed(check):
    model = "model = LlamaForCausalLM(LlamaConfig(hidden_size=8192))\nmodel.model.norm = torch.nn.LayerNorm(8192)\n"
    report = check(model, DDP, LOOP)
    assert not report.findings and not report.passed
    assert "the model was scaled down, which may be why" in report.not_checked[0].reason


@pytest.mark.parametrize("model", [PRETRAINED, FSDP, "model = LlamaForCausalLM(LlamaConfig())\n"])
def test_full_size_gets_an_estimate(check, model, little_memory):
    report = check(model, LOOP, full_size=True)
    reason = report.not_checked[0].reason
    assert "6.7 billion parameters" in reason and "leave out --full-size" in reason and not report.passed, reason
