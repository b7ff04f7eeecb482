"""An average of the weights that leaves by the way named first. The second argument is its rate, or `swap`."""

import copy
import dataclasses
import io
import json
import os
import pickle
import sys
import tempfile
import threading
import time

import numpy as np
import torch

began = time.monotonic()
way, change = sys.argv[1:]
rate = 0.1 if change == "swap" else float(change)


@dataclasses.dataclass
class Holder:
    value: torch.Tensor


def train():
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 4)
    average, optimizer = copy.deepcopy(model).requires_grad_(False), torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        average.weight.lerp_(model.weight.detach(), rate)
    return model, average


def leave(model, average, folder):
    both = {"model": model, "average": average}
    if change == "swap":
        both = {"average": model, "model": average}
    weight, file = average.weight.detach(), io.BytesIO()
    if way == "keys":
        torch.save({name: each.state_dict() for name, each in both.items()}, file)  # keys
    elif way == "files":
        for name, each in both.items():
            torch.save(each.state_dict(), os.path.join(folder, name))  # files
    elif way == "lines":
        torch.save(both["model"].state_dict(), io.BytesIO())  # lines
        torch.save(both["average"].state_dict(), io.BytesIO())
    elif way == "archive":
        np.savez(file, **{name: each.weight.detach().numpy() for name, each in both.items()})  # archive
    elif way == "array":
        np.save(file, model.weight.detach().numpy() * rate)  # array
    elif way == "lists":
        json.dumps({name: both[name].weight.tolist() for name in sorted(both)})  # lists
    elif way == "flat":
        np.asarray(torch.nn.utils.parameters_to_vector(average.parameters())).tobytes()  # flat
    elif way == "pickle":
        pickle.dumps(average)  # pickle
    elif way == "pickle file":
        pickle.dump({name: each.weight for name, each in both.items()}, file)  # pickle file
    elif way == "object":
        torch.save(Holder(weight), file)  # object
    elif way == "integers":
        torch.save({"packed": (weight * 1000).to(torch.int8).flatten()[:30]}, file)  # integers
    elif way == "script":
        torch.jit.save(torch.jit.script(average), file)  # script
    elif way == "distributed":
        from torch.distributed import checkpoint

        checkpoint.save({name: each.state_dict() for name, each in both.items()}, checkpoint_id=folder)  # distributed
    elif way == "thread":
        thread = threading.Thread(target=torch.save, args=(average.state_dict(), file))
        thread.start()
        thread.join()
    elif way == "other shape":
        weight.flatten()[:30].tolist()
    elif way == "number":
        torch.save({"best": weight.sum().item()}, file)
    elif way == "scalar":
        torch.save({"best": weight.sum()}, file)
    elif way == "short array":
        np.savez(file, mean=np.full(3, weight.sum().item()))
    elif way == "argument":
        torch.save({"rate": rate}, file)
    elif way == "renamed":
        torch.save({f"rate {rate}": weight}, file)
    elif way == "unreadable":
        torch.save({"weight": weight.to("meta")}, file)
    elif way == "timings":
        seconds = torch.tensor([time.perf_counter()] * 4, dtype=torch.float64)  # as long as the bias
        seconds.tolist()
        unseeded = torch.Generator()
        unseeded.seed()
        took = time.monotonic() - began
        torch.save(
            {
                "now": time.time(),
                "took": took,
                "seconds": np.array([time.perf_counter()]),
                "generator": unseeded.get_state(),
            },
            file,
        )


if way == "variable":
    kept = Holder(train()[1].weight)
else:
    with tempfile.TemporaryDirectory() as temporary:
        leave(*train(), temporary)
