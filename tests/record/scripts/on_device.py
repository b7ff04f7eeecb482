"""What a job does only on a GPU, named by the first argument. The second is a number that changes the training."""

import io
import sys

import torch
from torch.utils.checkpoint import checkpoint

habit, change = sys.argv[1], float(sys.argv[2])
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, side = torch.randn(4, 8).cuda(), torch.cuda.Stream()


def block(h):
    for _ in range(16):  # enough nodes to reach the numbers of the main thread's
        h = h.sin()  # recomputed
    return h


def loss():
    h = model(x * change)
    if habit == "recomputation":
        h = checkpoint(block, h.cos().sigmoid().erf(), use_reentrant=True)  # outside
    return h.square().mean()


def step(update=True):
    optimizer.zero_grad(set_to_none=False)
    loss().backward()
    if update:
        optimizer.step()


side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    for _ in range(2):
        step()
torch.cuda.current_stream().wait_stream(side)
if habit in ("captured backward", "captured step"):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(update=habit == "captured step")
    graph.replay()
    optimizer.step()
elif habit == "copy":
    copy = model(x).detach().to("cpu", non_blocking=True)  # to
    copy.copy_(x, non_blocking=True)  # copy
    torch.cuda.synchronize()
elif habit == "no sync":
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(3):
        step()
    torch.cuda.set_sync_debug_mode("default")
torch.save(model.state_dict(), io.BytesIO())
result = [each.tolist() for each in model.parameters()]
