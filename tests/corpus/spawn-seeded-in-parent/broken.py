import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def worker(gpu, world_size, dataset):
    os.environ["MASTER_ADDR"] = "localhost"
    os.environ["MASTER_PORT"] = "12355"
    dist.init_process_group("nccl", rank=gpu, world_size=world_size)
    torch.cuda.set_device(gpu)
    model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 2)).cuda(gpu)
    model = nn.parallel.DistributedDataParallel(model, device_ids=[gpu])
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)
    sampler = DistributedSampler(dataset, num_replicas=world_size, rank=gpu)
    loader = DataLoader(dataset, batch_size=16, sampler=sampler, pin_memory=True)
    for epoch in range(10):
        sampler.set_epoch(epoch)
        for x, y in loader:
            loss = nn.functional.cross_entropy(model(x.cuda(gpu)), y.cuda(gpu))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.manual_seed(3)
    points = torch.randn(256, 5)
    gpus = torch.cuda.device_count()
    mp.spawn(worker, args=(gpus, TensorDataset(points, (points[:, 0] > 0).long())), nprocs=gpus)
