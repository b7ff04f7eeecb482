import os
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SEED, HORIZON, ACTION_DIM, CONTEXT = 42, 4, 6, 16


def set_seed(seed):
    random.seed(seed)
    torch.manual_seed(seed)


class FlowPolicy(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.prefix = nn.Linear(CONTEXT, width)
        self.suffix = nn.Linear(ACTION_DIM + 1, width)
        self.expert = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, ACTION_DIM))

    def forward(self, context, actions):
        noise = torch.randn(actions.shape, device=actions.device)
        t = torch.rand(len(actions), device=actions.device).pow(1 / 1.5)[:, None, None]
        x_t = t * noise + (1 - t) * actions
        tokens = self.suffix(torch.cat([x_t, t.expand(-1, HORIZON, 1)], dim=-1))
        velocity = self.expert(tokens + self.prefix(context)[:, None])
        return (velocity - (noise - actions)).square().mean()


def main():
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    if kind == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if kind == "cuda" else "gloo")
    set_seed(SEED)

    context = torch.randn(160, CONTEXT)
    chunks = torch.tanh(context @ torch.randn(CONTEXT, HORIZON * ACTION_DIM) / 4).view(-1, HORIZON, ACTION_DIM)
    dataset = TensorDataset(context, chunks)
    sampler = DistributedSampler(dataset, seed=SEED)
    loader = DataLoader(dataset, batch_size=10, sampler=sampler)

    policy = FlowPolicy().to(kind)
    mesh = init_device_mesh(kind, (dist.get_world_size(),))
    fully_shard(policy.expert, mesh=mesh)
    fully_shard(policy, mesh=mesh)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=2e-3, betas=(0.9, 0.95))

    for epoch in range(3):
        sampler.set_epoch(epoch)
        for observation, actions in loader:
            loss = policy(observation.to(kind), actions.to(kind))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"epoch {epoch} flow loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
