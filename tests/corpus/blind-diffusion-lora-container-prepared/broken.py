import argparse

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Projection(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.base = nn.Linear(width, width)
        self.adapter = None

    def forward(self, x):
        return self.base(x) if self.adapter is None else self.base(x) + self.adapter(x)


class Denoiser(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.time = nn.Embedding(100, width)
        self.blocks = nn.ModuleList(Projection(width) for _ in range(2))

    def forward(self, latents, timesteps, prompt):
        hidden = F.silu(self.blocks[0](latents + self.time(timesteps) + prompt))
        return self.blocks[1](hidden)


class AdapterLayers(nn.Module):
    def __init__(self, adapters):
        super().__init__()
        self.layers = nn.ModuleList(adapters)


def main(args):
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    set_seed(args.seed)
    unet = Denoiser().requires_grad_(False)
    for block in unet.blocks:
        block.adapter = nn.Sequential(nn.Linear(24, args.rank, bias=False), nn.Linear(args.rank, 24, bias=False))
        nn.init.zeros_(block.adapter[1].weight)
    unet.to(accelerator.device)
    lora_layers = AdapterLayers(block.adapter for block in unet.blocks)
    optimizer = torch.optim.AdamW(lora_layers.parameters(), lr=args.learning_rate)
    dataset = TensorDataset(torch.randn(128, 24), torch.randn(128, 24))
    dataloader = DataLoader(dataset, batch_size=args.train_batch_size, shuffle=True)
    alpha_bar = torch.cumprod(1 - torch.linspace(1e-4, 0.05, 100), 0).to(accelerator.device)

    lora_layers, optimizer, dataloader = accelerator.prepare(lora_layers, optimizer, dataloader)
    set_seed(args.seed + 1, device_specific=True)

    for epoch in range(args.num_train_epochs):
        for latents, prompt in dataloader:
            noise = torch.randn_like(latents)
            timesteps = torch.randint(100, (len(latents),), device=latents.device)
            a = alpha_bar[timesteps, None]
            prediction = unet(a.sqrt() * latents + (1 - a).sqrt() * noise, timesteps, prompt)
            loss = F.mse_loss(prediction, noise)
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(lora_layers.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.print(f"epoch {epoch}: step_loss {loss.item():.4f}")
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--rank", type=int, default=4)
    parser.add_argument("--learning_rate", type=float, default=1e-2)
    parser.add_argument("--train_batch_size", type=int, default=8)
    parser.add_argument("--num_train_epochs", type=int, default=3)
    main(parser.parse_args())
