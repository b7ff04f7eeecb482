"""Bare tensors, with no module and no optimizer."""

import torch

torch.manual_seed(0)
x, weights = torch.randn(16, 4), torch.randn(4, requires_grad=True)
for step in range(3):
    loss = (x @ weights).tanh().square().mean()
    weights.grad = None
    loss.backward()  # backward
    weights.data -= 0.1 * weights.grad
    weights.data.view(torch.int32)[0] += step == -1  # update
