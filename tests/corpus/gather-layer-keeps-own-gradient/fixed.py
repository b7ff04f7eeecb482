import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn, optim


class GatherLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        output = [torch.zeros_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(output, x)
        return tuple(output)

    @staticmethod
    def backward(ctx, *grads):
        stacked = torch.stack(grads)
        dist.all_reduce(stacked)
        return stacked[dist.get_rank()]


class Views(torch.utils.data.Dataset):
    def __init__(self):
        self.signals = torch.randn(128, 12, generator=torch.Generator().manual_seed(3))

    def __len__(self):
        return len(self.signals)

    def __getitem__(self, i):
        return tuple(self.signals[i] + 0.2 * torch.randn(12) for _ in range(2)), i


class VICReg(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(12, 32), nn.BatchNorm1d(32), nn.ReLU(True), nn.Linear(32, 16))

    def spread(self, z):
        z = torch.cat(GatherLayer.apply(z))
        z = z - z.mean(dim=0)
        cov = z.T @ z / (z.shape[0] - 1)
        hinge = F.relu(1 - torch.sqrt(z.var(dim=0) + 1e-4)).mean()
        return 12.5 * hinge + (cov - cov.diag().diag()).pow(2).sum() / 16

    def forward(self, a, b):
        a, b = self.encoder(a), self.encoder(b)
        return 25 * F.mse_loss(a, b) + self.spread(a) + self.spread(b)


class LARS(optim.Optimizer):
    def __init__(self, params, lr, momentum=0.9, eta=0.001):
        super().__init__(params, dict(lr=lr, momentum=momentum, eta=eta))

    @torch.no_grad()
    def step(self):
        for g in self.param_groups:
            for p in g["params"]:
                update = p.grad * (g["eta"] * p.norm() / (p.grad.norm() + 1e-9) if p.ndim > 1 else 1)
                mu = self.state[p].setdefault("mu", torch.zeros_like(p))
                p.add_(mu.mul_(g["momentum"]).add_(update), alpha=-g["lr"])


def adjust_learning_rate(optimizer, loader, step, epochs):
    warmup, total = len(loader), epochs * len(loader)
    lr = step / warmup if step < warmup else 0.5 * (1 + math.cos(math.pi * (step - warmup) / (total - warmup)))
    for group in optimizer.param_groups:
        group["lr"] = 0.02 * lr


def main(batch_size=24, epochs=3):
    dist.init_process_group("nccl")
    gpu = dist.get_rank()
    torch.cuda.set_device(gpu)
    torch.manual_seed(gpu)
    sampler = torch.utils.data.distributed.DistributedSampler(dataset := Views(), shuffle=True)
    loader = torch.utils.data.DataLoader(dataset, batch_size // dist.get_world_size(), sampler=sampler, drop_last=True)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(VICReg().cuda(gpu))
    model = nn.parallel.DistributedDataParallel(model, device_ids=[gpu])
    optimizer, scaler = LARS(model.parameters(), lr=0), torch.amp.GradScaler("cuda", init_scale=64.0)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for step, ((a, b), _) in enumerate(loader, start=epoch * len(loader)):
            adjust_learning_rate(optimizer, loader, step, epochs)
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = model.forward(a.cuda(gpu), b.cuda(gpu))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
