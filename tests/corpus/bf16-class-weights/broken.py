import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Engine:
    def __init__(self, args):
        self.gpu = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(self.gpu)
        torch.manual_seed(args.seed)
        x = torch.randn(256, 20)
        data = TensorDataset(x, x[:, :3].argmax(1))
        self.loader = DataLoader(data, args.batch_size, sampler=DistributedSampler(data), pin_memory=True)
        net = nn.Sequential(nn.Linear(20, 48), nn.GELU(), nn.Dropout(0.1), nn.Linear(48, 3)).cuda()
        self.net = nn.parallel.DistributedDataParallel(net, device_ids=[self.gpu])
        self.weights = torch.tensor([1.0, 1.01, 0.99]).cuda()
        self.criterion = nn.CrossEntropyLoss(weight=self.weights)
        self.optimizer = torch.optim.AdamW(self.net.parameters(), lr=args.lr)
        torch.manual_seed(args.seed + 1 + dist.get_rank())

    def step(self, x, y):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            loss = self.criterion(self.net(x), y)
        self.optimizer.zero_grad(set_to_none=True)
        loss.backward()
        nn.utils.clip_grad_norm_(self.net.parameters(), 0.1)
        self.optimizer.step()

    def fit(self, epochs):
        for epoch in range(epochs):
            self.loader.sampler.set_epoch(epoch)
            for x, y in self.loader:
                self.step(x.cuda(non_blocking=True), y.cuda(non_blocking=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=5)
    dist.init_process_group("nccl")
    Engine(parser.parse_args()).fit(epochs=2)
    dist.destroy_process_group()
