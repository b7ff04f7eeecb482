"""A fine-tune of a pretrained model through the Trainer, under `instep run`. It downloads distilgpt2 once."""

import os
import subprocess
import sys

import pytest
from support.launching import INSTEP, TORCHRUN, TWO, Launch

pytestmark = [pytest.mark.slow, pytest.mark.gpu_like]

RUN = [*INSTEP, "run", "--json", "report.json"]
FINE_TUNE = """
import hashlib, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments, set_seed

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
texts = [f"Rank {index} trains on the batch that follows batch {index * 7}." for index in range(12)]
rows = [{"input_ids": ids[:8], "labels": ids[:8]} for ids in tokenizer(texts)["input_ids"]]

class Evaluate(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if "hang" in sys.argv and state.global_step == 2 and args.process_index == 1:
            control.should_evaluate = True

arguments = TrainingArguments(
    "out", max_steps=3, per_device_train_batch_size=2, save_strategy="no", report_to=[], optim="sgd",
    use_cpu=not torch.cuda.is_available(), ddp_find_unused_parameters=False, disable_tqdm=True,
)
Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4], callbacks=[Evaluate()]).train()
digest = hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in model.parameters()))
if arguments.process_index == 0:
    print("weights", digest.hexdigest())
"""


@pytest.fixture(scope="module", autouse=True)
def downloaded():
    """The tests' jobs look up no host names, so the model is fetched first."""
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*", "vocab.json", "merges.txt"]
    code = f"import huggingface_hub as hub; hub.snapshot_download('distilbert/distilgpt2', allow_patterns={files})"
    environment = {name: value for name, value in os.environ.items() if name != "RES_OPTIONS"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=280)


def launch(folder, launcher, *arguments):
    (folder / "train.py").write_text(FINE_TUNE)
    return Launch(folder, *launcher, *TWO, "train.py", *arguments, HF_HUB_OFFLINE="1")


@pytest.mark.timeout(600)
def test_it_has_torchruns_bits_and_passes(tmp_path):
    stock, guarded = (launch(tmp_path, launcher).wait(0, 280) for launcher in (TORCHRUN, RUN))
    assert guarded.out.split("weights")[1] == stock.out.split("weights")[1]
    assert guarded.report["passed"] == ["hang", "drift"] and not guarded.report["findings"]


def test_a_hang_in_it_is_named(tmp_path):
    (finding,) = launch(tmp_path, RUN, "hang").wait(1, 280).report["findings"]
    assert finding["kind"] == "hang" and '"hang" in sys.argv' in finding["locations"][0]["source"]
