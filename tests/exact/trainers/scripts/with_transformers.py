import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import instep

instep.seed(0)
os.makedirs("out", exist_ok=True)
rows = [torch.randint(1, 32, (8,)) for _ in range(70)]
samples = [{"input_ids": row, "labels": row} for row in rows]
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=3,
    num_train_epochs=2,
    eval_strategy="epoch",
    save_steps=2,
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
)
trainer = Trainer(model, arguments, train_dataset=samples[:51], eval_dataset=samples[51:])
instep.make_exact(trainer)
trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
print("fingerprint", instep.fingerprint(model))
