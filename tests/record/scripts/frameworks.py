"""A few steps with evaluation, logging and checkpoints, in the framework that the argument names."""

import os
import sys
import tempfile

import torch
from torch import nn

for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # it is one process
    os.environ.pop(name, None)
torch.manual_seed(0)
data = [{"x": torch.randn(4), "labels": torch.randn(1)} for _ in range(8)]
layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
folder = tempfile.TemporaryDirectory()

if sys.argv[1] == "lightning":
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = layers

        def training_step(self, batch):
            return nn.functional.mse_loss(self.layers(batch["x"]), batch["labels"])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, max_time="00:01:00:00", default_root_dir=folder.name)
    trainer.fit(Task(), *[torch.utils.data.DataLoader(data, 4)] * 2)
else:
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = layers

        def forward(self, x, labels):
            return {"loss": nn.functional.mse_loss(logits := self.layers(x), labels), "logits": logits}

    arguments = TrainingArguments(folder.name, use_cpu=True, max_steps=2, per_device_train_batch_size=4, report_to=[])
    trainer = Trainer(Model(), arguments, train_dataset=data)
    trainer.train()
    trainer.predict(data)

folder.cleanup()
result = [each.tolist() for each in layers.state_dict().values()]
