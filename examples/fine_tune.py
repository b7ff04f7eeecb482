"""Fine-tunes distilgpt2 with the Transformers Trainer, and prints one fingerprint however it is launched.

    python examples/fine_tune.py
    torchrun --standalone --nproc-per-node 2 examples/fine_tune.py

It needs transformers and accelerate, and downloads the model (350 MB). The number of ranks must divide
`--micro-batches`. With `--output FOLDER`, stop it at any time and start it again on another number of ranks.
"""

import argparse
import os
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint

import instep

HELD_OUT = 12  # paragraphs


def paragraphs(tokenizer):
    """Of Python's language reference, which comes with Python."""
    texts = dict.fromkeys(" ".join(each.split()) for name in sorted(topics) for each in topics[name].split("\n\n"))
    return [tokenizer(text, truncation=True, max_length=32) for text in texts if len(text) > 80]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--micro-batches", type=int, default=6, help="in a step, over all ranks")
    parser.add_argument("--output", help="a folder for checkpoints")
    options = parser.parse_args()
    accumulation, left = divmod(options.micro_batches, int(os.environ.get("WORLD_SIZE", 1)))
    if left or not accumulation:
        parser.error("the number of ranks must divide --micro-batches")

    instep.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    samples = paragraphs(tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            options.output or scratch,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            gradient_accumulation_steps=accumulation,
            max_steps=options.steps,
            logging_steps=1,
            save_strategy="steps" if options.output else "no",
            save_steps=5,
            save_total_limit=2,
            use_cpu=not torch.cuda.is_available(),
            disable_tqdm=True,
            report_to="none",
        )
        trainer = Trainer(
            AutoModelForCausalLM.from_pretrained(options.model),
            arguments,
            DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=samples[HELD_OUT:],
            eval_dataset=samples[:HELD_OUT],
        )
        instep.make_exact(trainer)
        has_output = options.output and os.path.isdir(options.output)
        trainer.train(resume_from_checkpoint=get_last_checkpoint(options.output) if has_output else None)
        loss = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        print(f"held-out loss {loss!r}, fingerprint {instep.fingerprint(trainer.model, trainer.optimizer)}")


if __name__ == "__main__":
    main()
