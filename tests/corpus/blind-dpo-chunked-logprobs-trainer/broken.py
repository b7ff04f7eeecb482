"""DPO with log-probabilities computed in chunks, so the full logits never exist at once."""
import copy
import tempfile

import torch
import torch.nn.functional as F
from torch import nn
from transformers import Trainer, TrainingArguments, set_seed


class TinyLM(nn.Module):
    def __init__(self, vocab=48, width=24):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.mixer = nn.GRU(width, width, batch_first=True)
        self.lm_head = nn.Linear(width, vocab, bias=False)

    def sequence_logps(self, input_ids, chunk=4):
        hidden = self.mixer(self.embed(input_ids[:, :-1]))[0]
        total = 0
        for states, targets in zip(hidden.split(chunk, 1), input_ids[:, 1:].split(chunk, 1)):
            total = total + self.lm_head(states).log_softmax(-1).gather(-1, targets[..., None]).sum((1, 2))
        return total

    def forward(self, input_ids):
        return self.sequence_logps(input_ids)


class PreferenceTrainer(Trainer):
    def __init__(self, *args, beta=0.1, **kwargs):
        super().__init__(*args, **kwargs)
        self.beta = beta
        self.ref_model = copy.deepcopy(self.model).requires_grad_(False).eval()

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        pairs = torch.cat([inputs["chosen"], inputs["rejected"]])
        with torch.no_grad():
            ref_logps = self.ref_model.sequence_logps(pairs)
        policy = self.accelerator.unwrap_model(model)
        logps = policy.sequence_logps(pairs)
        chosen, rejected = (logps - ref_logps).chunk(2)
        loss = -F.logsigmoid(self.beta * (chosen - rejected)).mean()
        return (loss, {"margin": chosen - rejected}) if return_outputs else loss


def main():
    set_seed(21)
    rows = [{"chosen": torch.randint(0, 30, (13,)), "rejected": torch.randint(18, 48, (13,))} for _ in range(64)]
    with tempfile.TemporaryDirectory() as output_dir:
        args = TrainingArguments(
            output_dir=output_dir,
            per_device_train_batch_size=4,
            num_train_epochs=2,
            learning_rate=5e-3,
            logging_steps=8,
            save_strategy="no",
            report_to=[],
            remove_unused_columns=False,
            disable_tqdm=True,
            use_cpu=True,
            ddp_backend="gloo",
            ddp_find_unused_parameters=False,
            seed=21,
        )
        PreferenceTrainer(model=TinyLM(), args=args, train_dataset=rows).train()


if __name__ == "__main__":
    main()
