import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPERTS, VOCAB, WIDTH = 4, 32, 24


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) * 0.1)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens):
        x = self.embed(tokens).flatten(0, 1)
        probs = self.router(x).float().softmax(-1)
        gate, choice = probs.max(-1)
        x = x + gate[:, None] * F.silu(torch.einsum("nd,ndh->nh", x, self.up[choice]))
        return self.head(x), probs, choice


def fit(fabric, model, optimizer, loader, epochs=2):
    for epoch in range(epochs):
        for (tokens,) in loader:
            logits, probs, choice = model(tokens[:, :-1])
            load = F.one_hot(choice, EXPERTS).float().mean(0)
            balance = EXPERTS * (load * probs.mean(0)).sum()
            loss = F.cross_entropy(logits, tokens[:, 1:].flatten()) + 0.002 * balance
            fabric.backward(loss)
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
        fabric.print(f"epoch {epoch}: {loss.item():.3f}")


if __name__ == "__main__":
    fabric = L.Fabric(accelerator="cuda", devices="auto", strategy="ddp", precision="bf16-mixed")
    fabric.launch()
    fabric.seed_everything(7)
    text = torch.randint(VOCAB, (96, 17))
    model = Mixture()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
    fit(fabric, model, optimizer, fabric.setup_dataloaders(DataLoader(TensorDataset(text), batch_size=8, shuffle=True)))
