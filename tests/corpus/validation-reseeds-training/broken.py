import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler


class Experiment:
    def __init__(self):
        torch.manual_seed(2)
        signals = torch.randn(136, 3) @ torch.randn(3, 10)
        self.sampler = DistributedSampler(signals[:120])
        self.loader = DataLoader(signals[:120], batch_size=12, sampler=self.sampler)
        self.held_out = signals[120:]
        self.model = DDP(nn.Sequential(nn.Linear(10, 6), nn.Tanh(), nn.Linear(6, 10)))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=3e-3)
        self.seed = 200 + dist.get_rank()
        torch.manual_seed(self.seed)

    def train_epoch(self, epoch):
        self.sampler.set_epoch(epoch)
        for clean in self.loader:
            noisy = clean + 0.3 * torch.randn_like(clean)
            self.optimizer.zero_grad()
            F.mse_loss(self.model(noisy), clean).backward()
            self.optimizer.step()

    @torch.no_grad()
    def validate(self):
        torch.manual_seed(self.seed + 1000)
        noise = torch.randn(self.held_out.shape)
        return F.mse_loss(self.model.module(self.held_out + 0.3 * noise), self.held_out).item()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    experiment = Experiment()
    for epoch in range(50):
        experiment.train_epoch(epoch)
        print(epoch, experiment.validate())
    dist.destroy_process_group()
