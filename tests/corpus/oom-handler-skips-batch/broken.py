import torch
import torch.distributed as dist
from torch import nn


class Engine:
    def __init__(self):
        dist.init_process_group("gloo")
        torch.manual_seed(3)
        self.net = nn.parallel.DistributedDataParallel(nn.GRU(6, 6, batch_first=True))
        self.opt = torch.optim.Adam(self.net.parameters())
        self.skipped = 0

    def allocate(self, batch):
        if batch.shape[1] > 40:
            raise torch.OutOfMemoryError("tried to allocate too much")
        return batch

    def train_step(self, batch):
        try:
            out, _ = self.net(self.allocate(batch))
            out.pow(2).mean().backward()
        except torch.OutOfMemoryError:
            self.skipped += 1
            self.opt.zero_grad()
            return None
        self.opt.step()
        self.opt.zero_grad()
        return out

    def fit(self, lengths):
        for length in lengths:
            self.train_step(torch.randn(4, length, 6))
        skipped = torch.tensor(self.skipped)
        dist.all_reduce(skipped)


engine = Engine()
engine.fit([[12, 30, 18, 22, 9, 14], [20, 11, 64, 8, 31, 17]][dist.get_rank() % 2])
dist.destroy_process_group()
