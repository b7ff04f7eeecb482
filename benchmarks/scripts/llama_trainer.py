"""Fine-tunes a causal language model with the Trainer: `llama_trainer.py MODEL [--lora] [--tokens N]`."""

import argparse
import os

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--lora", action="store_true")
parser.add_argument("--tokens", type=int, default=512)
options = parser.parse_args()


class Documents(torch.utils.data.Dataset):
    def __init__(self, first, count):
        self.first, self.count = first, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.first + index)
        ids = torch.randint(128_000, (options.tokens,), generator=generator)
        return {"input_ids": ids, "labels": ids}


arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=2,
    num_train_epochs=3,
    learning_rate=2e-5,
    bf16=True,
    eval_strategy="epoch",
    save_steps=500,
    ddp_find_unused_parameters=False,
    report_to="none",
)
set_seed(0)
model = AutoModelForCausalLM.from_pretrained(
    options.model, dtype=torch.bfloat16, attn_implementation="flash_attention_2"
)
if options.lora:
    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
trainer = Trainer(model, arguments, train_dataset=Documents(0, 20_000), eval_dataset=Documents(20_000, 200))
trainer.train(resume_from_checkpoint=get_last_checkpoint("out") if os.path.isdir("out") else None)
trainer.save_model("final")
