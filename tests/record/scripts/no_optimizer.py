"""Steps that no optimizer shows. The arguments are the style, where the weights are kept, and the last rate."""

import io
import sys

import torch
import torch.distributed as dist

style, kept, last_rate = sys.argv[1:]


def train():
    torch.manual_seed(0)
    model, x = torch.nn.Linear(8, 2), torch.randn(16, 8)
    weights = {name: each.detach().clone() for name, each in model.named_parameters()}
    if dist.is_initialized():
        model, x = torch.nn.parallel.DistributedDataParallel(model), x[dist.get_rank() :: dist.get_world_size()]
    optimizer = torch.optim.SGD(model.parameters()) if style == "compiled optimizer" else None

    def loss(weights):
        return torch.func.functional_call(model, weights, (x,)).square().sum()

    for rate in (0.01, 0.01, float(last_rate)):
        if style == "func":
            gradients = torch.func.grad(loss)(weights)
            weights = {name: each - rate * gradients[name] for name, each in weights.items()}
        elif style == "compiled optimizer":
            model(x).square().sum().backward()
            optimizer.param_groups[0]["lr"] = torch.tensor(rate)
            torch.compile(lambda: optimizer.step(), backend="eager")()
        elif style == "search":
            with torch.no_grad():
                model.weight += rate * model(x).mean() * torch.randn(2, 8)
        else:
            model.zero_grad()
            if style == "grad":
                gradients = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
            else:
                model(x).square().sum().backward()
                gradients = [each.grad for each in model.parameters()]
            for each, gradient in zip(model.parameters(), gradients, strict=True):
                if style == "new storage":
                    each.data = each.data - rate * gradient
                else:
                    each.data -= rate * gradient
    return weights if style == "func" else model


if kept == "saved":
    torch.save(train(), io.BytesIO())
elif kept == "global":
    trained = train()
else:
    train()
