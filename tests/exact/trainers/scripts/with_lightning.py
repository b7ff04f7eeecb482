import os

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import instep


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 3))

    def training_step(self, batch):
        self.log("loss", loss := F.cross_entropy(self.layers(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self.layers(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


L.seed_everything(0)
train, held_out = random_split(TensorDataset(torch.randn(129, 8), torch.randint(3, (129,))), [102, 27])
model = Classifier()
saving = L.pytorch.callbacks.ModelCheckpoint("out", every_n_train_steps=2, save_last=True)
devices = int(os.environ.get("WORLD_SIZE", 1))
trainer = L.Trainer(devices=devices, accumulate_grad_batches=3, max_epochs=2, callbacks=saving, logger=False)
instep.make_exact(trainer)
trainer.fit(model, DataLoader(train, 4, shuffle=True), DataLoader(held_out, 4), ckpt_path="last")
print("fingerprint", instep.fingerprint(model))
