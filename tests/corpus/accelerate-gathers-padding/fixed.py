import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make(count):
    x = torch.randn(count, 4)
    return TensorDataset(x, x[:, :1] - x[:, 1:2])


torch.manual_seed(12)
accelerator = Accelerator()
net = nn.Sequential(nn.Linear(4, 8), nn.ELU(), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(net.parameters(), lr=5e-3)
train_loader = DataLoader(make(96), batch_size=8, shuffle=True)
test_loader = DataLoader(make(43), batch_size=8)
net, optimizer, train_loader, test_loader = accelerator.prepare(net, optimizer, train_loader, test_loader)

for _ in range(2):
    for x, y in train_loader:
        accelerator.backward(nn.functional.mse_loss(net(x), y))
        optimizer.step()
        optimizer.zero_grad()

net.eval()
errors = []
for x, y in test_loader:
    with torch.no_grad():
        errors.append(accelerator.gather_for_metrics((net(x) - y).abs()))
accelerator.print(f"test error {torch.cat(errors).mean():.4f}")
accelerator.end_training()
