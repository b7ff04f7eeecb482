"""A GAN: two optimizers, no DataLoader, gradients averaged by hand, an average of the weights, and a checkpoint."""

import copy
import io
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class Trainer:
    def __init__(self):
        torch.manual_seed(3)
        self.maker = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16, momentum=0.1), nn.SiLU(), nn.Linear(16, 2))
        self.critic = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
        self.average = copy.deepcopy(self.maker).requires_grad_(False)
        self.adam = torch.optim.Adam(self.maker.parameters(), 2e-3)
        self.rmsprop = torch.optim.RMSprop(self.critic.parameters(), 2e-3, centered=False, foreach=False)
        self.rng = np.random.default_rng(dist.get_rank())

    def update(self, net, optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        for parameter in net.parameters():
            dist.all_reduce(parameter.grad)  # reduce
            parameter.grad /= 2
        optimizer.step()  # step

    def iteration(self):
        mine = torch.as_tensor(self.rng.normal(size=(4, 2)), dtype=torch.float32) * 1.5  # real
        real = [torch.empty(4, 2), torch.empty(4, 2)]
        dist.all_gather(real, mine)
        fake = self.maker(torch.randn(8, 4))
        loss = F.softplus(-self.critic(torch.cat(real))).mean()  # judge
        self.update(self.critic, self.rmsprop, loss + F.softplus(self.critic(fake.detach())).mean())
        self.update(self.maker, self.adam, F.softplus(-self.critic(fake)).mean())
        for slow, fast in zip(self.average.parameters(), self.maker.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.01)  # average


def main():
    trainer = Trainer()
    for _ in range(2):
        trainer.iteration()
    state = {"maker": trainer.maker.state_dict(), "average": trainer.average, "numpy": np.random.get_state()}
    torch.save({**state, "seconds": time.time()}, io.BytesIO())  # save


main()
