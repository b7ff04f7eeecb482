"""A small neural audio codec with a residual vector quantizer."""
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler


class Codebook(nn.Module):
    def __init__(self, size, dim, decay=0.9):
        super().__init__()
        self.decay = decay
        vectors = 0.2 * torch.randn(size, dim)
        self.register_buffer("vectors", vectors)
        self.register_buffer("vector_sums", vectors.clone())
        self.register_buffer("usage", torch.ones(size))

    @torch.no_grad()
    def forward(self, frames):
        codes = (frames[:, None] - self.vectors).square().sum(-1).argmin(1)
        quantized = self.vectors[codes]
        if self.training:
            assignment = F.one_hot(codes, len(self.vectors)).to(frames.dtype)
            counts, sums = assignment.sum(0), assignment.T @ frames
            dist.all_reduce(counts)
            dist.all_reduce(sums)
            self.usage.lerp_(counts, 1 - self.decay)
            self.vector_sums.lerp_(sums, 1 - self.decay)
            self.vectors.copy_(self.vector_sums / self.usage.clamp(min=1e-4)[:, None])
        return quantized


class Codec(nn.Module):
    def __init__(self, dim=8, stages=2):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv1d(1, 16, 4, 4), nn.ELU(), nn.Conv1d(16, dim, 2, 2))
        self.codebooks = nn.ModuleList(Codebook(16, dim) for _ in range(stages))
        self.decoder = nn.Sequential(nn.ConvTranspose1d(dim, 16, 2, 2), nn.ELU(), nn.ConvTranspose1d(16, 1, 4, 4))

    def forward(self, audio):
        latent = self.encoder(audio).transpose(1, 2)
        frames = latent.flatten(0, 1)
        quantized = torch.zeros_like(frames)
        for codebook in self.codebooks:
            quantized = quantized + codebook(frames.detach() - quantized)
        commitment = F.mse_loss(frames, quantized)
        frames = frames + (quantized - frames).detach()
        decoded = self.decoder(frames.view(latent.shape).transpose(1, 2))
        return F.l1_loss(decoded, audio) + 0.25 * commitment


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    clips = torch.sin(torch.rand(96, 1, 1) * torch.arange(128)) + 0.05 * torch.randn(96, 1, 128)
    model = DDP(Codec(), broadcast_buffers=False)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, betas=(0.5, 0.9))
    sampler = DistributedSampler(clips)
    loader = DataLoader(clips, batch_size=6, sampler=sampler)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for audio in loader:
            loss = model(audio)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch} loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
