"""The Python of docs/exact.md in instep 0.1.0, and a last line that prints what it leaves."""

import torch
import torch.nn.functional as F
from torch import nn

import instep

instep.seed(0)
dataset = torch.utils.data.TensorDataset(torch.randn(500, 16), torch.randint(4, (500,)))
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))

run = instep.Exact(model, seed=0, shards=8)  # on GPUs, add device="cuda"
optimizer = torch.optim.AdamW(model.parameters())
loader = run.loader(dataset, batch_size=64, shuffle=True)  # the global batch

for epoch in range(loader.epoch, 2):
    for step in loader:
        for x, y in step:  # this rank's shards
            x, y = x.to(run.device), y.to(run.device)
            run.backward(F.cross_entropy(model(x), y), weight=len(y))
        optimizer.step()  # gradients are global here, and so is step.loss
        optimizer.zero_grad()

print(instep.fingerprint(model, optimizer))


scaler = torch.amp.GradScaler(run.device.type)
for step in loader:
    for x, y in step:
        with torch.autocast(run.device.type, torch.float16):
            loss = F.cross_entropy(model(x.to(run.device)), y.to(run.device))
        run.backward(loss, scaler=scaler)
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


model.eval()
logits, labels = run.map(lambda batch: (model(batch[0].to(run.device)), batch[1]), dataset, batch_size=64)
accuracy = (logits.argmax(1) == labels).float().mean()
model.train()


parts = {"model": model, "optimizer": optimizer, "run": run}
if run.rank == 0:
    torch.save({name: part.state_dict() for name, part in parts.items()}, "checkpoint.pt")
torch.distributed.barrier()

for name, state in torch.load("checkpoint.pt", map_location="cpu", weights_only=True).items():  # on every rank
    parts[name].load_state_dict(state)


run.verify()
for step in loader:
    for x, y in step:  # the first of these loops has one more turn, with step.verifying set
        run.backward(F.cross_entropy(model(x.to(run.device)), y.to(run.device)))
    optimizer.step()
    optimizer.zero_grad()

print(instep.fingerprint(model, optimizer, logits, accuracy))
