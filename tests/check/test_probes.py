"""The probes that all questions share can be installed and removed in one process."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from instep.check.probes import draws, position

pytestmark = pytest.mark.quick


def test_only_outermost_calls_are_heard_of_and_only_while_the_probe_is_installed():
    model, heard = nn.Sequential(nn.Linear(2, 2)), []
    listening = position.listen(forward=lambda module, *_: heard.append(module), backward=lambda: heard.append("back"))
    with listening:
        with position.PositionProbe():
            with pytest.raises(RuntimeError):
                model(torch.ones(3))
            x = torch.ones(2, requires_grad=True)
            loss = model(x).sum()
            torch.autograd.grad(loss, x, create_graph=True)  # a penalty on the input is part of the forward pass
            loss.backward()
        model(x).sum().backward()
    assert heard == [model, model, "back"] and position.thread.depth == 0


def test_draws_are_seen_only_while_the_probe_is_installed():
    seen = []

    def draw_from_each():
        return torch.rand(1), np.random.rand(), random.random()

    with draws.intercept(lambda call, proceed: (seen.append(call.library), proceed())[1]):
        with draws.DrawProbe():
            draw_from_each()
        draw_from_each()
    assert seen == ["torch", "numpy", "random"]
