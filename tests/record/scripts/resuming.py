"""Its arguments: a folder, and to resume after the second epoch, `resume` and what to forget."""

import sys

import torch

folder, *mode = sys.argv[1:]
torch.manual_seed(0)
rows = torch.randn(32, 8)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 8))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
for name, state in torch.load(f"{folder}/1.pt").items() if mode else ():
    if name not in mode:
        parts[name].load_state_dict(state)
for epoch in range(2 if mode else 0, 4):
    for x in torch.utils.data.DataLoader(rows.roll(epoch, 0), 8):
        (model(x) - x).square().mean().backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    torch.save({name: part.state_dict() for name, part in parts.items()}, f"{folder}/{epoch}.pt")
