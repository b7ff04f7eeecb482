"""A few steps with one of torch's features, named by the argument. The result holds all that recording must keep."""

import contextlib
import copy
import pickle
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

feature = sys.argv[1]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.GELU(), nn.Linear(16, 8))
run, around, notes = model, contextlib.nullcontext, []

if feature in ("fsdp", "tensor parallel"):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    if feature == "fsdp":
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "3": RowwiseParallel()})
elif feature in ("aot_eager", "inductor"):
    run = torch.compile(model, backend=feature)
elif feature == "compiled conversions":

    @torch.compile(backend="aot_eager")
    def run(x):
        slope = torch.func.grad(lambda x: x.sin().sum())(x)
        return model(torch.from_numpy(x.numpy() * 2) + slope) * x.argmax(1).tolist()[0]
elif feature == "autocast":

    def around():
        return torch.autocast("cpu", torch.bfloat16)
elif feature == "dispatch mode":
    counter = FlopCounterMode(display=False)

    def around():
        return counter
elif feature == "script":
    run = torch.jit.script(model)
elif feature == "trace":
    run = torch.jit.trace(model, torch.ones(4, 8), check_trace=False)
elif feature == "fx":
    run = torch.fx.symbolic_trace(model)
    notes.append(run.code)
elif feature == "vmap":
    run = torch.vmap(model, randomness="different")
elif feature == "lazy":
    run = model = nn.Sequential(nn.LazyLinear(8))
elif feature == "sparse":
    model = nn.Embedding(8, 8, sparse=True)

    def run(x):
        return model(x.argmax(1))
elif feature == "custom operator":

    @torch.library.custom_op("features::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.detach().numpy() * 2)

    def run(x):
        return model(x) + twice(x)


def loss_of(x):
    with around():
        loss = run(x).float().square().mean()
    if feature == "double backward":
        (gradient,) = torch.autograd.grad(loss, model[0].weight, create_graph=True)
        loss = loss + gradient.square().sum()
    optimizer.zero_grad()
    loss.backward()
    with torch.no_grad():
        torch.tensor(0.0).add_(time.perf_counter())
    return loss


def step(x):
    loss_of(x)
    optimizer.step()


optimizer = (torch.optim.LBFGS if feature == "closure" else torch.optim.SGD)(model.parameters(), lr=0.1)
for _ in range(3):
    x = torch.randn(4, 8)
    if feature == "closure":
        optimizer.step(lambda x=x: loss_of(x))
    elif feature == "compiled optimizer":
        loss_of(x)
        torch.compile(lambda: optimizer.step(), backend="aot_eager")()
    else:
        step(x)
    if feature == "inference":
        with torch.inference_mode():
            notes.append(pickle.loads(pickle.dumps(copy.deepcopy(model)))(x).tolist())
    if feature == "thread":
        thread = threading.Thread(target=lambda: model[0](torch.full((1, 8), time.perf_counter())))
        thread.start()
        thread.join()

if feature == "dispatch mode":
    notes.append(counter.get_total_flops())
weights = [(each.to_local() if hasattr(each, "to_local") else each).tolist() for each in model.parameters()]
result = weights, torch.rand(1).item(), notes, dict(counters["stats"]), sum(counters["graph_break"].values())
