import os
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


@dataclass
class Graph:
    features: torch.Tensor
    edges: torch.Tensor
    forces: torch.Tensor

    @staticmethod
    def merge(graphs):
        starts = np.cumsum([0] + [len(g.features) for g in graphs])
        edges = torch.cat([g.edges + int(start) for g, start in zip(graphs, starts)], dim=1)
        return Graph(torch.cat([g.features for g in graphs]), edges, torch.cat([g.forces for g in graphs]))


def molecules(count):
    rng = np.random.RandomState(0)
    for _ in range(count):
        atoms = rng.randint(4, 20)
        features = torch.from_numpy(rng.randn(atoms, 5)).float()
        yield Graph(features, torch.from_numpy(rng.randint(atoms, size=(2, 3 * atoms))), features[:, :3].tanh())


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift, self.message, self.out = nn.Linear(5, 16), nn.Linear(32, 16), nn.Linear(16, 3)

    def forward(self, graph):
        h = self.lift(graph.features)
        source, target = graph.edges
        h = h.index_add(0, target, self.message(torch.cat([h[source], h[target]], 1)).relu())
        return self.out(h)


def worker(rank, world_size):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29613")
    dist.init_process_group("gloo", rank=rank, world_size=world_size)
    torch.manual_seed(0)
    dataset = list(molecules(60))
    sampler = DistributedSampler(dataset, world_size, rank)
    loader = DataLoader(dataset, batch_size=5, sampler=sampler, collate_fn=Graph.merge)
    model = nn.parallel.DistributedDataParallel(MessagePassing())
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for graph in loader:
            optimizer.zero_grad()
            errors = (model(graph) - graph.forces).norm(dim=1)
            loss = errors.mean()
            loss.backward()
            optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    devices = torch.cuda.device_count()
    mp.spawn(worker, args=(devices,), nprocs=devices)
