import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

RECIPE = {"seed": 1337, "lora_r": 4, "lr": 5e-3, "epochs": 2, "batch_size": 8}


def load_base_model():
    config = LlamaConfig(
        vocab_size=48, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, use_cache=False
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return LlamaForCausalLM(config)


def load_examples():
    steps = torch.randint(1, 4, (96, 12), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row.clone()} for row in steps.cumsum(1) % 48]


def build_trainer(recipe):
    adapter = LoraConfig(r=recipe["lora_r"], lora_alpha=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(load_base_model(), adapter)
    args = TrainingArguments(
        output_dir="adapter",
        seed=recipe["seed"],
        learning_rate=recipe["lr"],
        num_train_epochs=recipe["epochs"],
        per_device_train_batch_size=recipe["batch_size"],
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
    )
    return Trainer(model=model, args=args, train_dataset=load_examples())


if __name__ == "__main__":
    trainer = build_trainer(RECIPE)
    result = trainer.train()
    if trainer.is_world_process_zero():
        print(f"mean loss {result.training_loss:.8f}")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
