"""Small jobs for the Transformers Trainer and TRL."""

import random
from contextlib import suppress

import datasets
import peft
import tokenizers
import torch
import transformers
from support.trainer_ranks import accumulation
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import instep
import instep.exact.trainers.huggingface_training

with suppress(ImportError):
    import deepspeed  # noqa: F401  Accelerate would import it in every fork.

WORDS = ["<pad>", "<end>", *(f"w{number}" for number in range(30))]
TIMES = ("runtime", "per_second", "preparation_time", "flos")


def tokenizer(vocabulary=WORDS[2:]):
    indices = {word: index for index, word in enumerate([*WORDS[:2], *vocabulary])}
    model = tokenizers.models.WordLevel(indices, unk_token="<pad>")
    words = tokenizers.Tokenizer(model)
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def texts(count, seed=0):
    draw = random.Random(seed)
    return [{"input_ids": [draw.randrange(2, len(WORDS)) for _ in range(draw.randint(3, 9))]} for _ in range(count)]


def sentences(count, seed=0):
    return [" ".join(WORDS[index] for index in each["input_ids"]) + " " for each in texts(count, seed)]


def collate(samples, length=None):
    length = length or max(len(each["input_ids"]) for each in samples)
    ids = torch.tensor([each["input_ids"] + [0] * (length - len(each["input_ids"])) for each in samples])
    return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def gpt(dropout=0.1):
    sizes = {"vocab_size": len(WORDS), "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    return GPT2LMHeadModel(GPT2Config(**sizes, **rates, bos_token_id=1, eos_token_id=1, pad_token_id=0))


def llama(dropout=0.1):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
    return LlamaForCausalLM(LlamaConfig(**sizes, **tokens, attention_dropout=dropout))


def arguments(folder, kind=TrainingArguments, **changes):
    """27 samples make two steps of 6 micro-batches, and a third of one whole micro-batch and a short one."""
    defaults = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": accumulation(),
        "num_train_epochs": 2,
        "learning_rate": 1e-2,
        "warmup_steps": 2,
        "lr_scheduler_type": "cosine",
        "max_grad_norm": 0.5,
        "logging_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return kind(**defaults | changes)


def language_model(folder, dropout=0.1, kind=Trainer, parts=None, **changes):
    args = arguments(folder, **changes)
    transformers.set_seed(0)
    defaults = {"model": gpt(dropout), "train_dataset": texts(27), "eval_dataset": texts(11, 1)}
    return kind(args=args, **defaults | {"data_collator": collate} | (parts or {}))


def sft(folder, dropout=0.1, **changes):
    args = arguments(folder, SFTConfig, max_length=16, **changes)
    transformers.set_seed(0)
    train, held_out = (datasets.Dataset.from_dict({"text": sentences(*each)}) for each in [(27, 0), (11, 1)])
    lora = peft.LoraConfig(r=2, lora_dropout=dropout, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    parts = {"train_dataset": train, "eval_dataset": held_out, "processing_class": tokenizer(), "peft_config": lora}
    return SFTTrainer(llama(dropout), args, **parts)


def dpo(folder, dropout=0.1, **changes):
    args = arguments(folder, DPOConfig, max_length=24, disable_dropout=False, **changes)
    transformers.set_seed(0)
    train, held_out = (
        datasets.Dataset.from_dict(
            {name: sentences(count, seed + index) for index, name in enumerate(["prompt", "chosen", "rejected"])}
        )
        for count, seed in [(27, 0), (7, 3)]
    )
    parts = {"train_dataset": train, "eval_dataset": held_out, "processing_class": tokenizer()}
    return DPOTrainer(llama(dropout), llama(dropout), args=args, **parts)


def train(make, folder, resume=None, exact=True, options=None, **changes):
    """The bits at the end, and all that was logged."""
    trainer = make(folder, **changes)
    trainer.remove_callback(transformers.PrinterCallback)
    if exact:
        instep.make_exact(trainer, **options or {})
    output = trainer.train(resume_from_checkpoint=resume and str(resume))
    return {
        "bits": instep.fingerprint(trainer.model, trainer.optimizer.state_dict()["state"]),
        "weights": torch.cat([each.detach().flatten() for each in trainer.model.parameters()]).tolist(),
        "logs": [without_times(entry) for entry in trainer.state.log_history],
        "loss": output.training_loss,
    }


def without_times(entry):
    return {name: repr(value) if value != value else value for name, value in entry.items() if not name.endswith(TIMES)}
