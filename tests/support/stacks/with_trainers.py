"""The Trainer or one of TRL's, and a wrapper, as in "dpo+fsdp2". The second argument names a fault to plant."""

import sys

import torch
import transformers
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed

(kind, wrapper), fault = sys.argv[1].split("+"), sys.argv[2]
WORDS = ["<pad>", "</s>", *(f"w{number}" for number in range(38))]
rows = torch.Generator().manual_seed(1)


def text():
    length = int(torch.randint(3, 9, (), generator=rows))
    return "".join(f" {WORDS[each]}" for each in torch.randint(2, len(WORDS), (length,), generator=rows))


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="</s>")


def reward(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]


class Callback(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        set_seed(args.seed + args.process_index)

    def on_step_end(self, args, state, control, model, **_):
        if fault == "hang" and state.is_world_process_zero:
            torch.distributed.barrier()
        if fault == "rng":
            torch.manual_seed(args.process_index)
        if fault == "drift" and state.is_world_process_zero:
            next(each for each in model.parameters() if each.requires_grad).data.mul_(0.9)


def with_faults(base):
    class Planted(base):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            is_planted = fault == "scaling" and torch.is_tensor(loss)  # an evaluation may ask for the outputs too
            return loss / self.accelerator.num_processes if is_planted else loss

    return Planted


options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_epochs": 2, "bf16": True}
options |= {"eval_strategy": "epoch", "per_device_eval_batch_size": 4}
if wrapper.startswith("fsdp"):
    options |= {"fsdp": True, "fsdp_config": {"version": int(wrapper[-1])}}
elif wrapper.startswith("zero"):
    automatic = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"], "auto")
    automatic |= {"gradient_accumulation_steps": "auto", "bf16": {"enabled": "auto"}}
    options["deepspeed"] = automatic | {"zero_optimization": {"stage": int(wrapper[-1])}}

if fault != "unrepeatable":
    set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
config = LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, attention_dropout=0.1, **sizes)
model, words = LlamaForCausalLM(config), tokenizer()
given = {"callbacks": [Callback()], "processing_class": words}
if kind == "trainer":
    base, arguments = Trainer, TrainingArguments("out", **options)
    samples = [words(text()) for _ in range(48)]
    given["data_collator"] = transformers.DataCollatorForLanguageModeling(words, mlm=False)
else:
    import datasets
    import peft
    import trl

    if kind == "dpo":
        options["disable_dropout"] = False
    if kind == "grpo":
        options |= {"num_generations": 2, "max_completion_length": 4}
        given["reward_funcs"] = reward
    base = getattr(trl, f"{kind.upper()}Trainer")
    arguments = getattr(trl, f"{kind.upper()}Config")("out", **options)
    columns = {"sft": ["text"], "dpo": ["prompt", "chosen", "rejected"], "grpo": ["prompt"]}[kind]
    samples = [{name: text() for name in columns} for _ in range(48)]
    given["peft_config"] = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
collect = list if kind == "trainer" else datasets.Dataset.from_list
data, held_out = collect(samples[:32]), collect(samples[20:36] if fault == "data" else samples[32:])
with_faults(base)(model=model, args=arguments, train_dataset=data, eval_dataset=held_out, **given).train()
