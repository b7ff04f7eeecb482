"""The `scaling` question under Lightning, the Hugging Face Trainer and Accelerate."""

import pytest
from support.checking import Asker

pytestmark = pytest.mark.slow

LIGHTNING = """
import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


L.seed_everything(0)
loader = DataLoader(TensorDataset(torch.randn(48, 3, 8, 8), torch.randint(4, (48,))), batch_size=4, shuffle=True)
trainer = L.Trainer(accelerator="gpu", devices=-1, strategy="ddp", sync_batchnorm=True, max_epochs=2, logger=False)
trainer.fit(Classifier(), loader)
"""
TRAINER = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed


def collate(rows):
    tokens = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens != 0, "labels": tokens.masked_fill(tokens == 0, -100)}


set_seed(0)
texts = [{"input_ids": torch.randint(1, 40, (int(length),))} for length in torch.randint(4, 20, (72,))]
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=3,
    gradient_accumulation_steps=2,
    num_train_epochs=2,
    report_to=[],
    average_tokens_across_devices=True,
)
model = LlamaForCausalLM(LlamaConfig(vocab_size=40, **sizes))
Trainer(model, arguments, data_collator=collate, train_dataset=texts).train()
"""
DISPATCHED = """
import torch
from accelerate import Accelerator


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from torch.randn(400, 6, generator=torch.Generator().manual_seed(1))


accelerator = Accelerator()
torch.manual_seed(0)
model = torch.nn.Linear(6, 6)
optimizer = torch.optim.AdamW(model.parameters())
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(Stream(), 4))
torch.manual_seed(accelerator.process_index)
for epoch in range(2):
    for x in loader:
        accelerator.backward((model(x + torch.randn_like(x)) - x).square().mean())
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture(scope="module")
def ask():
    asker = Asker("import lightning", "from transformers import Trainer")
    yield asker
    asker.close()


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("text", [LIGHTNING, TRAINER, DISPATCHED], ids=["lightning", "trainer", "dispatched"])
def test_a_correct_script_differs_by_rounding(ask, text, ranks):
    report = ask(text, nproc=ranks)
    assert "scaling" in report.passed and [each.slug for each in report.findings] == ["float-rounding"], report


def test_lightnings_switch_is_named(ask):
    [warning] = ask(LIGHTNING.replace("sync_batchnorm=True, ", "")).warnings
    assert warning.slug == "per-rank-batchnorm" and "sync_batchnorm=True" in warning.fix


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_trainers_switch_is_named(ask, ranks):
    [error] = ask(TRAINER.replace("across_devices=True", "across_devices=False"), nproc=ranks).errors
    assert error.slug == "local-mean" and "average_tokens_across_devices=True" in error.fix
    assert "average_tokens_across_devices=False" in error.locations[0].source


def test_a_fault_is_found_where_one_rank_loads_for_all(ask):
    assert [each.slug for each in ask(DISPATCHED.replace(".mean()", ".sum()")).errors] == ["summed-loss"]


def test_the_trainers_factor_on_a_classifiers_loss_is_named_with_its_switch(ask):
    text = TRAINER.replace("ForCausalLM", "ForSequenceClassification").replace("=40,", "=40, pad_token_id=0,")
    text = text.replace("tokens.masked_fill(tokens == 0, -100)", "tokens[:, 0] % 2")
    [error] = ask(text).errors
    assert (
        error.slug == "gradient-scale" and error.fix == "set average_tokens_across_devices=False in TrainingArguments"
    )
    assert "in the code of transformers and not in yours" in error.details[-1]
    assert "scaling" in ask(text.replace("across_devices=True", "across_devices=False")).passed
