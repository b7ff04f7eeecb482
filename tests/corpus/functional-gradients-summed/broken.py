import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector

POINTS = 60


def residual(net, x):
    """Of u'' + sin(x) = 0."""
    x = x.requires_grad_(True)
    (du,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    (ddu,) = torch.autograd.grad(du.sum(), x, create_graph=True)
    return ddu + torch.sin(x)


def synchronise(parameters, gradients):
    flat = parameters_to_vector(gradients)
    dist.all_reduce(flat)
    for p, piece in zip(parameters, flat.split([p.numel() for p in parameters])):
        p.grad = piece.view_as(p)


def solve():
    torch.manual_seed(11)
    net = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 1))
    parameters = list(net.parameters())
    optimizer = torch.optim.SGD(parameters, lr=0.01, momentum=0.9)
    ends = torch.tensor([[0.0], [torch.pi]])
    torch.manual_seed(100 + dist.get_rank())
    for iteration in range(300):
        x = torch.pi * torch.rand(POINTS // dist.get_world_size(), 1)
        loss = residual(net, x).square().mean() + net(ends).square().mean()
        synchronise(parameters, torch.autograd.grad(loss, parameters))
        optimizer.step()
        if iteration % 100 == 0 and dist.get_rank() == 0:
            print(iteration, float(loss))


dist.init_process_group("gloo")
solve()
dist.destroy_process_group()
