from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler


class Quantizer(nn.Module):
    def __init__(self, dim, size, codebook_optimizer):
        super().__init__()
        self.codes = nn.Parameter(0.3 * torch.randn(size, dim))
        self.codebook_optimizer = codebook_optimizer([self.codes])

    def lookup(self, z):
        distance = (z.detach()[..., None, :] - self.codes.detach()).square().sum(-1)
        return F.embedding(distance.argmin(-1), self.codes)

    def forward(self, fmap):
        z = fmap.movedim(1, -1)
        if self.training:
            F.mse_loss(self.lookup(z), z.detach()).backward()
            self.codebook_optimizer.step()
            self.codebook_optimizer.zero_grad()
        quantized = self.lookup(z).detach()
        commitment = F.mse_loss(z, quantized)
        return (z + (quantized - z).detach()).movedim(-1, 1), commitment


dist.init_process_group("gloo")
torch.manual_seed(1234)

images = F.interpolate(torch.rand(192, 1, 4, 4), size=16, mode="bilinear")
sampler = DistributedSampler(images, seed=1234)
loader = DataLoader(images, batch_size=12, sampler=sampler)

encoder = DDP(nn.Sequential(nn.Conv2d(1, 8, 4, 2, 1), nn.GELU(), nn.Conv2d(8, 6, 4, 2, 1)))
decoder = DDP(nn.Sequential(nn.ConvTranspose2d(6, 8, 4, 2, 1), nn.GELU(), nn.ConvTranspose2d(8, 1, 4, 2, 1)))
vq = Quantizer(6, 16, partial(torch.optim.SGD, lr=1.0))
opt = torch.optim.AdamW([*encoder.parameters(), *decoder.parameters()], lr=1e-3)

for epoch in range(3):
    sampler.set_epoch(epoch)
    for x in loader:
        tokens, commitment = vq(encoder(x))
        rec = F.mse_loss(decoder(tokens), x)
        opt.zero_grad()
        (rec + 0.25 * commitment).backward()
        opt.step()
    if dist.get_rank() == 0:
        print(f"epoch {epoch} | rec {rec.item():.4f} | commit {commitment.item():.4f}")

dist.destroy_process_group()
