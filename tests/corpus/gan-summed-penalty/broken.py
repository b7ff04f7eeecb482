import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

BATCH, LATENT = 8, 4


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Softplus(), nn.Linear(16, outputs))


def r1_penalty(scores, real):
    (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
    return slope.square().sum()


dist.init_process_group("gloo")
torch.manual_seed(2)
points = torch.randn(64, 2) * 0.3 + 1
sampler = DistributedSampler(points)
loader = DataLoader(points, batch_size=BATCH, sampler=sampler, drop_last=True)
G, D = DDP(mlp(LATENT, 2)), DDP(mlp(2, 1))
opt_g = torch.optim.Adam(G.parameters(), lr=2e-3, betas=(0.0, 0.99))
opt_d = torch.optim.Adam(D.parameters(), lr=2e-3, betas=(0.0, 0.99))
torch.manual_seed(20 + dist.get_rank())

for epoch in range(2):
    sampler.set_epoch(epoch)
    for real in loader:
        fake = G(torch.randn(BATCH, LATENT))

        opt_d.zero_grad()
        real.requires_grad_()
        real_scores, fake_scores = D(torch.cat([real, fake.detach()])).chunk(2)
        loss_d = F.softplus(-real_scores).mean() + F.softplus(fake_scores).mean()
        loss_d = loss_d + 0.5 * r1_penalty(real_scores, real)
        loss_d.backward()
        opt_d.step()

        opt_g.zero_grad()
        F.softplus(-D(fake)).mean().backward()
        opt_g.step()

dist.destroy_process_group()
