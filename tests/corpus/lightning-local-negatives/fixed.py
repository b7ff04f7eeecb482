import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Towers(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Linear(14, 16), nn.ReLU(), nn.Linear(16, 8))
        self.text = nn.Linear(6, 8)
        self.log_scale = nn.Parameter(torch.tensor(1.5))

    def training_step(self, batch, batch_idx):
        images, texts = F.normalize(self.image(batch[0])), F.normalize(self.text(batch[1]))
        images, texts = (self.all_gather(each, sync_grads=True).view(-1, 8) for each in (images, texts))
        logits = self.log_scale.exp() * images @ texts.t()
        labels = torch.arange(len(logits), device=self.device)
        loss = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.t(), labels)) / 2
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=5e-3)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


if __name__ == "__main__":
    L.seed_everything(3)
    images = torch.randn(96, 14)
    pairs = TensorDataset(images, images[:, :6] + 0.2 * torch.randn(96, 6))
    trainer = L.Trainer(accelerator="gpu", max_epochs=2, gradient_clip_val=1.0, logger=False, enable_checkpointing=False)
    trainer.fit(Towers(), DataLoader(pairs, batch_size=8, shuffle=True))
