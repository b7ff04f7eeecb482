import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

import instep

instep.seed(0)
words = Tokenizer(models.WordLevel({str(index): index for index in range(32)}, unk_token="0"))
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
dataset = Dataset.from_dict({"input_ids": [torch.randint(2, 32, (4 + index % 7,)).tolist() for index in range(51)]})
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
arguments = SFTConfig(
    "out",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=3,
    num_train_epochs=2,
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
)
lora = LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
trainer = SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer, peft_config=lora)
instep.make_exact(trainer)
trainer.train()
print("fingerprint", instep.fingerprint(trainer.model))
