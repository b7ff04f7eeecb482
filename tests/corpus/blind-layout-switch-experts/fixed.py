import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

N_EXPERTS = 4
WIDTH = 16
GLOBAL_BATCH = 64


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, n_out, n_in):
        ctx.sizes = n_out, n_in
        received = rows.new_empty(sum(n_in), rows.shape[1])
        dist.all_to_all_single(received, rows.contiguous(), n_in, n_out)
        return received

    @staticmethod
    def backward(ctx, grad):
        n_out, n_in = ctx.sizes
        returned = grad.new_empty(sum(n_out), grad.shape[1])
        dist.all_to_all_single(returned, grad.contiguous(), n_out, n_in)
        return returned, None, None


class SwitchLayer(nn.Module):
    def __init__(self, rank, world):
        super().__init__()
        self.world, self.per_rank = world, N_EXPERTS // world
        self.gate = nn.Linear(WIDTH, N_EXPERTS, bias=False)
        everyone = [nn.Sequential(nn.Linear(WIDTH, 32), nn.SiLU(), nn.Linear(32, WIDTH)) for _ in range(N_EXPERTS)]
        self.experts = nn.ModuleList(everyone[rank * self.per_rank:(rank + 1) * self.per_rank])

    def forward(self, x):
        weight, choice = self.gate(x).softmax(-1).max(-1)
        order = choice.argsort(stable=True)
        sent = torch.bincount(choice, minlength=N_EXPERTS)
        got = torch.empty_like(sent)
        dist.all_to_all_single(got, sent)
        n_out = sent.view(self.world, -1).sum(1).tolist()
        n_in = got.view(self.world, -1).sum(1).tolist()
        rows = Exchange.apply(x[order], n_out, n_in)
        pieces = rows.split(got.tolist())
        done = torch.cat([self.experts[i % self.per_rank](piece) for i, piece in enumerate(pieces)])
        done = Exchange.apply(done, n_in, n_out)
        return x + weight[:, None] * done[order.argsort()]


def reduce_gradients(model, world):
    for name, param in model.named_parameters():
        if ".experts." not in name:
            dist.all_reduce(param.grad)
        param.grad /= world


dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(7)
features = torch.randn(640, 12)
labels = (features @ torch.randn(12, 5)).argmax(1)
dataset = TensorDataset(features, labels)
sampler = DistributedSampler(dataset, seed=7)
loader = DataLoader(dataset, batch_size=GLOBAL_BATCH // world, sampler=sampler)

model = nn.Sequential(nn.Linear(12, WIDTH), SwitchLayer(rank, world), nn.Linear(WIDTH, 5))
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        opt.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        reduce_gradients(model, world)
        opt.step()
    if rank == 0:
        print(epoch, round(loss.item(), 4))
dist.destroy_process_group()
