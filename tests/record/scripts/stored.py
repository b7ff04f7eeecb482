"""The job of the records in ../format-1. The argument is the rate of the average, or `func` for torch.func."""

import io
import sys

import torch

model = torch.nn.Linear(2, 1, bias=False)
torch.nn.init.constant_(model.weight, 0.5)  # powers of two give the same bits on every processor
batches = torch.utils.data.DataLoader([{"x": torch.ones(2) * index} for index in range(2)])
if "func" in sys.argv:
    torch.func.grad(lambda weights: torch.func.functional_call(model, weights, torch.ones(2)).sum())(model.state_dict())
else:
    optimizer, average = torch.optim.SGD(model.parameters(), lr=0.25), torch.zeros(1, 2)
    for batch in batches:
        model(batch["x"]).sum().backward()
        optimizer.step()
        average.lerp_(model.weight.detach(), float(sys.argv[1]))
    torch.save({"average": average, "steps": torch.tensor([2, 2])}, io.BytesIO())  # save
